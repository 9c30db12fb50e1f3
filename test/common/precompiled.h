/* What `make precompiled` compiles once. GCC uses that only for a file's first include. */
#ifdef __cplusplus
#include <gtest/gtest.h>
#endif
