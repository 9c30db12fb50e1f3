#include <ucs/type/status.h>

const char *ucs_status_string(ucs_status_t status)
{
    static const char *const errors[-UCS_ERR_LAST] = {
        [-UCS_OK] = "Success",
        [-UCS_ERR_NO_MESSAGE] = "No message is waiting",
        [-UCS_ERR_NO_RESOURCE] = "No resources are available for the operation",
        [-UCS_ERR_IO_ERROR] = "Input or output failed",
        [-UCS_ERR_NO_MEMORY] = "Out of memory",
        [-UCS_ERR_INVALID_PARAM] = "Invalid parameter",
        [-UCS_ERR_UNREACHABLE] = "The peer cannot be reached",
        [-UCS_ERR_INVALID_ADDR] = "Invalid address",
        [-UCS_ERR_NOT_IMPLEMENTED] = "Not implemented",
        [-UCS_ERR_MESSAGE_TRUNCATED] = "The message is longer than the buffer",
        [-UCS_ERR_NO_PROGRESS] = "No progress",
        [-UCS_ERR_BUFFER_TOO_SMALL] = "The buffer is too small",
        [-UCS_ERR_NO_ELEM] = "Not found",
        [-UCS_ERR_SOME_CONNECTS_FAILED] = "Some connections failed",
        [-UCS_ERR_NO_DEVICE] = "No such device",
        [-UCS_ERR_BUSY] = "Busy",
        [-UCS_ERR_CANCELED] = "Canceled",
        [-UCS_ERR_SHMEM_SEGMENT] = "Shared memory failed",
        [-UCS_ERR_ALREADY_EXISTS] = "Already exists",
        [-UCS_ERR_OUT_OF_RANGE] = "Out of range",
        [-UCS_ERR_TIMED_OUT] = "Timed out",
        [-UCS_ERR_EXCEEDS_LIMIT] = "A limit was reached",
        [-UCS_ERR_UNSUPPORTED] = "Not supported",
        [-UCS_ERR_REJECTED] = "The peer refused",
        [-UCS_ERR_NOT_CONNECTED] = "Not connected",
        [-UCS_ERR_CONNECTION_RESET] = "The peer closed the connection or died",
        [-UCS_ERR_ENDPOINT_TIMEOUT] = "The peer stopped responding",
    };

    if (status == UCS_INPROGRESS)
        return "In progress";
    if (status <= UCS_OK && status > UCS_ERR_LAST && errors[-status])
        return errors[-status];
    return "Unknown error";
}
