/* The small text files of /proc and /sys. */
#ifndef EBB_OS_TEXT_FILE_H
#define EBB_OS_TEXT_FILE_H

#include <stdint.h>

/* The text of the file `name` in `folder`, for the caller to free. NULL if there is none. */
char *ebb_os_text_read(const char *folder, const char *name);

/* The number on the first line that starts with `prefix`, and at most UINT64_MAX. `otherwise` if
 * there is no such number, or a negative one. */
uint64_t ebb_os_text_number(const char *folder, const char *name, const char *prefix,
                            uint64_t otherwise);

#endif
