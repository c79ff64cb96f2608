#include "os/kernel.h"

#include <stdlib.h>
#include <sys/utsname.h>

bool ebb_os_kernel_is_after(unsigned long major, unsigned long minor) {
    struct utsname system;
    if (uname(&system) != 0) {
        return false;
    }
    char *rest = NULL;
    unsigned long its_major = strtoul(system.release, &rest, 10);
    unsigned long its_minor = *rest == '.' ? strtoul(rest + 1, NULL, 10) : 0;
    return its_major > major || (its_major == major && its_minor > minor);
}
