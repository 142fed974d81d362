/* The fuzzer of packed bodies on standard input, cut anywhere, and with any one byte changed. */
#include <stdio.h>

#include "../fuzz/fuzz_bodies.c"

int main(void)
{
    static uint8_t data[1 << 16];
    size_t size = fread(data, 1, sizeof data, stdin);
    for (size_t at = 0; at < size; at++) {
        LLVMFuzzerTestOneInput(data, at);
        /* The last step brings the byte back to what it was. */
        for (int step = 0; step < 256; step++) {
            data[at]++;
            LLVMFuzzerTestOneInput(data, size);
        }
    }
    printf("%zu bytes\n", size);
    return 0;
}
