/** @file
 * A set of CPUs. */
#ifndef UCS_TYPE_CPU_SET_H
#define UCS_TYPE_CPU_SET_H

#include <stddef.h>
#include <string.h>

#define UCS_CPU_SETSIZE 1024
#define UCS_NCPUBITS (sizeof(ucs_cpu_mask_t) * 8)

typedef unsigned long ucs_cpu_mask_t;

typedef struct {
    ucs_cpu_mask_t ucs_bits[UCS_CPU_SETSIZE / UCS_NCPUBITS];
} ucs_cpu_set_t;

/** Updates a set. @param cpu Ignored from UCS_CPU_SETSIZE on. @param set Set. @param member Nonzero
 * to add `cpu`, or 0 to remove it. */
static inline void ucs_cpu_assign(size_t cpu, ucs_cpu_set_t *set, int member)
{
    if (cpu < UCS_CPU_SETSIZE) {
        ucs_cpu_mask_t *word = &set->ucs_bits[cpu / UCS_NCPUBITS], bit = 1UL << cpu % UCS_NCPUBITS;
        *word = member ? *word | bit : *word & ~bit;
    }
}

/** Tests membership. @param cpu CPU index. @param set Set. @return 1 if `cpu` is in `set`, or else
 * 0. */
static inline int ucs_cpu_is_set(int cpu, const ucs_cpu_set_t *set)
{
    return (size_t)cpu < UCS_CPU_SETSIZE &&
           (set->ucs_bits[cpu / UCS_NCPUBITS] >> cpu % UCS_NCPUBITS & 1);
}

#define UCS_CPU_ZERO(set) ((void)memset(set, 0, sizeof(ucs_cpu_set_t)))
#define UCS_CPU_SET(cpu, set) ucs_cpu_assign(cpu, set, 1)
#define UCS_CPU_CLR(cpu, set) ucs_cpu_assign(cpu, set, 0)

#endif
