/* Drives the C decoder, pairer and pump, for the sanitizers to watch. */
#include <fcntl.h>
#include <stdio.h>

#include "../fuzz/fuzz_lines.c"
#include "pump.c"

enum { LINES = 20000 };

static void decode_and_pair(void)
{
    static const char *formats[] = {
        "5 %d -7 @%x(2) 0->a a:ffffffff 1\n", "6 %d -7 @%x(2) 0->a 1 -12\n", "7 %d -7 @%x(a) R\n",
        "8 %d -7 @%x(a) M\n", "9 %d -7 %x 3\n", "a %d -7 %x R\n", "a %d -7 %x\n",
        "log: b %d -7 @%x(1) a 1\n",
    };
    for (int round = 0; round < 2000; round++) {
        int lines = round ? rand() % 30 : 520000; /* the first fills the tables */
        size_t size = 0;
        char *text = malloc((size_t)lines * 48 + 1);
        for (int i = 0; i < lines; i++)
            size += (size_t)sprintf(text + size, formats[rand() % (round ? 8 : 7)], i, rand() % (round ? 3 : 900000));
        for (int i = 0; round && size && i < round % 4; i++)
            text[(size_t)rand() % size] = (char)rand();
        size -= size && rand() % 2;
        text = realloc(text, size ? size : 1); /* so that a read past the end is caught */
        LLVMFuzzerTestOneInput((uint8_t *)text, size);
        free(text);
    }
    puts("decoded and paired");
}

static void *write_lines(void *fd)
{
    for (int i = 0; i < LINES; i++) {
        ssize_t written = write(*(int *)fd, "9 1 -7 a 1\n", 11);
        assert(written == 11);
    }
    close(*(int *)fd);
    return NULL;
}

static void pump_lines(size_t queue_bytes)
{
    enum { SOURCES = 3 };
    int pipes[SOURCES][2], fds[SOURCES], ended = 0;
    pthread_t writers[SOURCES];
    for (int i = 0; i < SOURCES; i++) {
        int failed = pipe(pipes[i]);
        assert(!failed);
        fds[i] = pipes[i][0];
        pthread_create(&writers[i], NULL, write_lines, &pipes[i][1]);
    }
    struct pump *pump = pump_start(fds, SOURCES, queue_bytes, 20000);
    uint64_t lines = 0, dropped = 0;
    while (ended < SOURCES) {
        usleep(300);
        for (struct piece *piece = pump_take(pump, 9000), *next; piece; piece = next) {
            for (uint32_t i = 0; i < piece->size; i++)
                lines += piece->data[i] == '\n';
            dropped += piece->dropped;
            ended += piece->error == -1;
            next = piece->next;
            free(piece);
        }
    }
    assert(lines + dropped == SOURCES * LINES && (queue_bytes || !dropped));
    pump_free(pump);
    for (int i = 0; i < SOURCES; i++)
        pthread_join(writers[i], NULL);
    printf("pumped a %s\n", queue_bytes ? "queue" : "pipe");
}

int main(void)
{
    decode_and_pair();
    pump_lines(0);
    pump_lines(1024);
}
