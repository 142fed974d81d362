/* smi_reader LOG: writes a line for each event that AMD's libamd_smi gives, until SIGTERM. */
#include <amd_smi/amdsmi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_EVENTS = 1024, WAIT_MS = 100, FIRST_ELEVEN_EVENTS = 0x7ff };

static volatile sig_atomic_t is_stopping;

static void stop(int number)
{
    (void)number;
    is_stopping = 1;
}

static void check(const char *what, int status)
{
    if (status) {
        fprintf(stderr, "smi_reader: %s failed with %d\n", what, status);
        exit(1);
    }
}

static amdsmi_processor_handle first_gpu(void)
{
    amdsmi_socket_handle socket;
    amdsmi_processor_handle gpu;
    uint32_t sockets = 1, gpus = 1;
    check("listing sockets", amdsmi_get_socket_handles(&sockets, &socket) || !sockets);
    check("listing GPUs", amdsmi_get_processor_handles(socket, &gpus, &gpu) || !gpus);
    return gpu;
}

int main(int argc, char **argv)
{
    static amdsmi_evt_notification_data_t events[MAX_EVENTS];
    FILE *log = argc == 2 ? fopen(argv[1], "w") : NULL;
    check("opening the log", !log);
    signal(SIGTERM, stop);
    check("starting", amdsmi_init(AMDSMI_INIT_AMD_GPUS));
    amdsmi_processor_handle gpu = first_gpu();
    check("opening events", amdsmi_init_gpu_event_notification(gpu));
    check("setting the mask", amdsmi_set_gpu_event_notification_mask(gpu, FIRST_ELEVEN_EVENTS));
    while (!is_stopping) {
        uint32_t count = MAX_EVENTS;
        if (amdsmi_get_gpu_event_notification(WAIT_MS, &count, events))
            continue; /* none came in time */
        for (uint32_t i = 0; i < count; i++)
            fprintf(log, "%d %s\n", events[i].event, events[i].message);
    }
    return fclose(log) != 0;
}
