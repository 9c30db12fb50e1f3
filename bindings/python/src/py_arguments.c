/* Argument parsing. PyArg_ParseTupleAndKeywords would cost more than a short send. */
#include "py_binding.h"

#include <netdb.h>

static int find_keyword_index(PyObject *keyword, const char *const *names)
{
    for (int i = 0; names[i]; i++) {
        if (PyUnicode_CompareWithASCIIString(keyword, names[i]) == 0)
            return i;
    }
    return -1;
}

/* Accepts the keyword at `index` only if it is the `timeout` of a blocking call. */
static UCS_F_NOINLINE bool read_extra_keyword(call_t *call, Py_ssize_t index, bool is_duplicate)
{
    PyObject *keyword = PyTuple_GetItem(call->keywords, index);

    if (!is_duplicate && call->deadline != NO_WAIT &&
        PyUnicode_CompareWithASCIIString(keyword, "timeout") == 0)
        return read_deadline(call->values[call->count + index], &call->deadline);
    return PyErr_Format(PyExc_TypeError, "%s() got %s argument %R", call->method,
                        is_duplicate ? "multiple values for" : "an unexpected keyword", keyword);
}

bool read_keywords(call_t *call, const char *const *names, int required, int count,
                   PyObject **values)
{
    Py_ssize_t keywords = call->keywords ? PyTuple_Size(call->keywords) : 0;

    if (call->count > count)
        return PyErr_Format(PyExc_TypeError, "%s() takes at most %d arguments (%zd given)",
                            call->method, count, call->count);

    for (Py_ssize_t i = 0; i < keywords; i++) {
        int index = find_keyword_index(PyTuple_GetItem(call->keywords, i), names);
        if (index >= 0 && !values[index])
            values[index] = call->values[call->count + i];
        else if (!read_extra_keyword(call, i, index >= 0))
            return false;
    }
    for (int i = 0; i < required; i++) {
        if (!values[i])
            return PyErr_Format(PyExc_TypeError, "%s() missing required argument '%s'",
                                call->method, names[i]);
    }
    return true;
}

bool convert_number(PyObject *value, const char *name, uint64_t max, uint64_t *number_p)
{
    PyObject *integer = PyLong_CheckExact(value) ? Py_NewRef(value) : PyNumber_Index(value);
    if (!integer)
        return false;
    uint64_t number = PyLong_AsUnsignedLong(integer);
    Py_DECREF(integer);
    if (number > max || (number == UINT64_MAX && PyErr_Occurred())) {
        PyErr_Clear();
        return PyErr_Format(PyExc_ValueError, "%s is %R; expected a value from 0 to %lu", name,
                            value, max);
    }
    *number_p = number;
    return true;
}

bool read_deadline(PyObject *timeout, uint64_t *deadline_p)
{
    const double max_seconds = 1e9;

    if (!timeout)
        return true;
    double seconds = timeout == Py_None ? max_seconds : PyFloat_AsDouble(timeout);
    if (!(seconds >= 0))
        return !PyErr_Occurred() &&
               PyErr_Format(PyExc_ValueError, "timeout is %R; expected 0 or more seconds, or None",
                            timeout);
    *deadline_p = seconds >= max_seconds ? NO_DEADLINE
                  : seconds == 0         ? 0
                                         : get_time_ns() + (uint64_t)(seconds * 1e9);
    return true;
}

/* The library accepts an address or a key without a length, and trusts the 16-bit length in its
 * header. The copy is zero-padded to that maximum, so truncated input fails its checksum. */
void *read_packed_bytes(PyObject *value)
{
    Py_buffer view;

    if (PyObject_GetBuffer(value, &view, PyBUF_SIMPLE) < 0)
        return nullptr;
    void *copy = PyMem_Calloc(1, view.len + sizeof(key_header_t) + UINT16_MAX);
    if (copy)
        memcpy(copy, view.buf, view.len);
    PyBuffer_Release(&view);
    return copy ? copy : PyErr_NoMemory();
}

/* Only one address of the host is tried, so client and server apply the same rule: prefer IPv4. */
bool read_socket_address(PyObject *pair, struct sockaddr_storage *storage, ucs_sock_addr_t *address)
{
    struct addrinfo hints = {.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM}, *results;
    const char *host;
    PyObject *port_value;
    uint64_t port = 0;
    char service[24];

    if (!PyTuple_Check(pair) || PyTuple_Size(pair) != 2)
        return PyErr_Format(PyExc_TypeError, "address is %R; expected a tuple (host, port)", pair);
    if (!PyArg_ParseTuple(pair, "sO;the host must be a string", &host, &port_value) ||
        !read_number(port_value, "the port", UINT16_MAX, &port))
        return false;
    snprintf(service, sizeof(service), "%lu", port);

    PyThreadState *thread = PyEval_SaveThread();
    int error = getaddrinfo(*host ? host : nullptr, service, &hints, &results);
    PyEval_RestoreThread(thread);
    if (error)
        return PyErr_Format(PyExc_OSError, "cannot resolve %R: %s", pair, gai_strerror(error));

    const struct addrinfo *selected = results;
    while (selected->ai_next && selected->ai_family != AF_INET)
        selected = selected->ai_next;
    memcpy(storage, selected->ai_addr, selected->ai_addrlen);
    *address =
        (ucs_sock_addr_t){.addr = (struct sockaddr *)storage, .addrlen = selected->ai_addrlen};
    freeaddrinfo(results);
    return true;
}

PyObject *make_socket_address(const struct sockaddr_storage *storage)
{
    char host[NI_MAXHOST], service[NI_MAXSERV];

    int error = getnameinfo((const struct sockaddr *)storage, sizeof(*storage), host, sizeof(host),
                            service, sizeof(service), NI_NUMERICHOST | NI_NUMERICSERV);
    return error ? PyErr_Format(PyExc_OSError, "%s", gai_strerror(error))
                 : Py_BuildValue("sl", host, strtol(service, nullptr, 10));
}
