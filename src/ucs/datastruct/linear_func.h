/** @file
 * A cost that grows with a size or a count. */
#ifndef UCS_LINEAR_FUNC_H_
#define UCS_LINEAR_FUNC_H_

/** f(x) = c + m * x */
typedef struct {
    double c;
    double m;
} ucs_linear_func_t;

#endif
