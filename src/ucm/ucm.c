/* With no registration cache there is nothing to invalidate: see the header. */
#include <ucm/api/ucm.h>

void ucm_set_external_event(int) {}

void ucm_vm_munmap(void *, size_t) {}

ucs_status_t ucm_test_events(int)
{
    return UCS_OK;
}

ucs_status_t ucm_test_external_events(int)
{
    return UCS_OK;
}
