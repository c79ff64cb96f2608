/* A library that depends on the driver and has none of its functions, as PyTorch's do. */
#include "standin.h"

__attribute__((visibility("default"))) int framework_context_depth(void) {
    return standin_context_depth();
}
