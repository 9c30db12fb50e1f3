/** @file
 * Memory events, as Open MPI reports them.
 *
 * Ferrule needs no such events to keep its registrations valid. These calls are safe from any
 * thread and from inside an allocator. */
#ifndef UCM_H_
#define UCM_H_

#include <ucs/type/status.h>

#include <stddef.h>

BEGIN_C_DECLS

/** The events that a caller can report. */
typedef enum ucm_event_type {
    UCM_EVENT_VM_MAPPED = UCS_BIT(16),
    UCM_EVENT_VM_UNMAPPED = UCS_BIT(17)
} ucm_event_type_t;

/** Does nothing. @param events The ::ucm_event_type_t bits that the caller will report. */
void ucm_set_external_event(int events);

/** Does nothing. @param address,length A range that was unmapped. */
void ucm_vm_munmap(void *address, size_t length);

/** Tests support for events, of which none is needed. @param events Unused. @return UCS_OK. */
ucs_status_t ucm_test_events(int events);

/** Tests support for reported events. @param events Unused. @return UCS_OK. */
ucs_status_t ucm_test_external_events(int events);

END_C_DECLS

#endif
