/* Converts a status to an exception, whose message is the error that the library logged. */
#include "py_binding.h"

#include <ucs/debug/log_def.h>

static PyObject *errors_module;

static thread_local struct {
    bool is_enabled;
    char text[1024];
} captured_error;

static ucs_log_func_rc_t capture_error(const char *, unsigned, const char *, ucs_log_level_t level,
                                       const ucs_log_component_config_t *, const char *format,
                                       va_list args)
{
    if (!captured_error.is_enabled || captured_error.text[0] || level != UCS_LOG_LEVEL_ERROR)
        return UCS_LOG_FUNC_RC_CONTINUE;
    vsnprintf(captured_error.text, sizeof(captured_error.text), format, args);
    return UCS_LOG_FUNC_RC_STOP;
}

int errors_init(void)
{
    ucs_log_push_handler(capture_error); /* affects only this module's library copy */
    errors_module = PyImport_ImportModule("ferrule._errors");
    return errors_module ? 0 : -1;
}

void error_capture_begin(void)
{
    captured_error.is_enabled = true;
}

void error_capture_end(ucs_status_t status)
{
    captured_error.is_enabled = false;
    if (captured_error.text[0] && !UCS_STATUS_IS_ERR(status)) {
        ucs_log_dispatch(__FILE__, __LINE__, __func__, UCS_LOG_LEVEL_ERROR, nullptr, "%s",
                         captured_error.text);
        captured_error.text[0] = '\0';
    }
}

bool has_captured_error(void)
{
    return captured_error.text[0];
}

bool check_status(ucs_status_t status)
{
    error_capture_end(status);
    return !UCS_STATUS_IS_ERR(status) || raise_status(status, 0);
}

static const char *get_exception_name(ucs_status_t status)
{
    switch (status) {
    case STATUS_CLOSED:
        return "ClosedError";
    case UCS_ERR_CANCELED:
        return "CancelledError";
    case UCS_ERR_MESSAGE_TRUNCATED:
        return "TruncatedError";
    case UCS_ERR_INVALID_PARAM:
    case UCS_ERR_INVALID_ADDR:
    case UCS_ERR_OUT_OF_RANGE:
        return "InvalidError";
    case UCS_ERR_UNREACHABLE:
    case UCS_ERR_REJECTED:
    case UCS_ERR_NOT_CONNECTED:
    case UCS_ERR_CONNECTION_RESET:
        return "PeerError";
    default:
        return UCS_IS_LINK_ERROR(status) || UCS_IS_ENDPOINT_ERROR(status) ? "PeerError" : "Error";
    }
}

/* Steals the reference to `error`, which is NULL if its constructor raised an exception. */
static void *raise_instance(PyObject *error)
{
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_DECREF(error);
    }
    return nullptr;
}

/* Steals the reference to `text`. */
static void *raise_error(ucs_status_t status, PyObject *text, size_t length)
{
    return raise_instance(PyObject_CallMethod(errors_module, get_exception_name(status), "Nin",
                                              text, status, (Py_ssize_t)length));
}

void *raise_timeout(const char *class_name, const char *text, PyObject *request)
{
    PyObject *error = PyObject_CallMethod(errors_module, class_name, "si", text, UCS_ERR_TIMED_OUT);

    if (error && PyObject_SetAttrString(error, "request", request) < 0)
        Py_CLEAR(error);
    Py_DECREF(request);
    return raise_instance(error);
}

void *raise_status(ucs_status_t status, size_t length)
{
    PyObject *text;

    if (captured_error.text[0])
        text = PyUnicode_FromFormat("%s", captured_error.text);
    else if (status == UCS_ERR_MESSAGE_TRUNCATED)
        text = PyUnicode_FromFormat("a message of %zu bytes does not fit; use a longer buffer",
                                    length);
    else if (status == STATUS_CLOSED)
        text = PyUnicode_FromString("the worker was closed before the operation completed");
    else
        text = PyUnicode_FromString(ucs_status_string(status));
    captured_error.text[0] = '\0';
    return raise_error(status, text, length);
}

void *raise_closed(const worker_t *worker, const char *object_name)
{
    return raise_error(
        STATUS_CLOSED,
        worker->generation != fork_generation
            ? PyUnicode_FromString("the worker was created before a fork; create one in the child")
            : PyUnicode_FromFormat("the %s is closed", worker->handle ? object_name : "worker"),
        0);
}
