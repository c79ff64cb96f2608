/* The release of Linux that is running. */
#ifndef EBB_OS_KERNEL_H
#define EBB_OS_KERNEL_H

#include <stdbool.h>

/* Whether it is of a later series: 5.11.0 is after 5.10, and 5.10.200 is not. */
bool ebb_os_kernel_is_after(unsigned long major, unsigned long minor);

#endif
