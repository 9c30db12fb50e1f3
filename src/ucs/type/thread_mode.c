#include <ucs/type/thread_mode.h>

#include <stddef.h>

const char *ucs_thread_mode_names[] = {"single", "serialized", "multi", nullptr};
