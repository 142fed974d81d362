/* The joiner's fuzzer on every truncation of standard input, and on every change to one byte. */
#include <stdio.h>

#include "../fuzz/fuzz_join.c"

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
