#include <ucs/memory/memory_type.h>

const char *ucs_memory_type_names[] = {"host",         "cuda",  "cuda-managed", "rocm",
                                       "rocm-managed", "rdma",  "ze-host",      "ze-device",
                                       "ze-managed",   "gaudi", "unknown"};
