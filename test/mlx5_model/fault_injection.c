/* Control commands from tests: NAME=NUMBER injects a fault; count_objects and clear_violations
 * return a response. */
#include "model.h"

#include <stdlib.h>

static const struct {
    const char *name;
    unsigned long *value, limit;
} settings[] = {
    {"drop_next", &model.drop_next, ULONG_MAX},
    {"drop_percent", &model.drop_percent, 100},
    {"fail", &model.fail_syndrome, UINT8_MAX},
    {"fail_after", &model.fail_after, ULONG_MAX},
    {"max_message", &model.max_message, 1 << 30},
    {"memlock", &model.memlock, 1},
    {"no_blueflame", &model.no_blueflame, 1},
    {"pause", &model.paused, 1},
    {"port_down", &model.port_down, 1},
    {"roce", &model.roce, 1},
    {"trace", &model.trace, 1},
};

static bool apply_setting(const char *command)
{
    char name[32];
    char *end;
    int value_offset = 0;

    if (sscanf(command, "%31[a-z_]=%n", name, &value_offset) != 1 || !value_offset)
        return false;

    long value = strtol(command + value_offset, &end, 0);
    if (end == command + value_offset || *end || value < 0)
        return false;
    for (size_t i = 0; i < sizeof(settings) / sizeof(*settings); i++) {
        if (strcmp(name, settings[i].name) == 0 && (unsigned long)value <= settings[i].limit) {
            *settings[i].value = value;
            return true;
        }
    }
    return false;
}

/* Omits address handles, whose number on RoCE depends on when sends are polled. A leaked handle
 * still shows, because its protection domain cannot be destroyed. */
static unsigned count_objects(void)
{
    const client_t *client;
    const object_t *object;
    unsigned count = 0;

    LIST_FOREACH(client, &model.clients, link)
    {
        LIST_FOREACH(object, &client->objects, link)
        count += object->kind != KIND_AH;
    }
    return count;
}

static void run_command(const char *command, char *response, size_t size)
{
    if (strcmp(command, "count_objects") == 0) {
        snprintf(response, size, "%u", count_objects());
    } else if (strcmp(command, "clear_violations") == 0) {
        snprintf(response, size, "%s", model.violations ? model.first_violation : "");
        model.violations = 0;
    } else if (!apply_setting(command)) {
        report_violation(nullptr, "invalid control command '%s'; see docs/testing-rdma.md",
                         command);
    }
}

void control_run_commands(const char *commands_text, char *response, size_t size)
{
    unsigned long was_down = model.port_down;
    unsigned long was_roce = model.roce;
    char command[64];
    client_t *client;

    response[0] = '\0';
    for (int command_length; sscanf(commands_text, "%63s%n", command, &command_length) == 1;
         commands_text += command_length)
        run_command(command, response, size);
    if (model.now && model.roce != was_roce) {
        report_violation(nullptr, "roce can be set only at startup, in MLX5_MODEL");
        model.roce = was_roce;
    }
    if (model.port_down == was_down)
        return;
    LIST_FOREACH(client, &model.clients, link)
    event_post_port(client, was_down ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
}
