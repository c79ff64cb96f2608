/* A doubly linked list whose links live inside its items, so that it never allocates. */
#ifndef EBB_BASE_LIST_H
#define EBB_BASE_LIST_H

#include <stddef.h>

typedef struct ebb_link {
    struct ebb_link *previous;
    struct ebb_link *next;
} ebb_link;

/* All zeros is the empty list. */
typedef struct ebb_list {
    ebb_link *first;
    ebb_link *last;
} ebb_list;

static inline void *ebb_link_item(ebb_link *link, size_t offset) {
    return link ? (char *)link - offset : NULL;
}

/* The item that holds `link` as its `member`, or NULL for no link. */
#define EBB_ITEM(link, type, member) ((type *)ebb_link_item((link), offsetof(type, member)))

/* Oldest first. The body may take `item` out of the list, but no other. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a type takes none */
#define EBB_EACH(type, item, list, member)                                          \
    for (type * (item) = EBB_ITEM((list).first, type, member), *item##_next = NULL; \
         (item) && (item##_next = EBB_ITEM((item)->member.next, type, member), 1);  \
         (item) = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline void ebb_list_append(ebb_list *list, ebb_link *link) {
    *link = (ebb_link){.previous = list->last};
    *(list->last ? &list->last->next : &list->first) = link;
    list->last = link;
}

static inline void ebb_list_remove(ebb_list *list, ebb_link *link) {
    *(link->previous ? &link->previous->next : &list->first) = link->next;
    *(link->next ? &link->next->previous : &list->last) = link->previous;
    *link = (ebb_link){0};
}

#endif
