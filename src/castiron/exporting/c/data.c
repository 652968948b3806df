/* data.bin as an array: the GPU kernels, the constants, and the weights if they are embedded. */
#ifdef __GNUC__
#ifdef _WIN32
#define SECTION ".section .rdata, \"dr\"\n"
#else
#define SECTION ".section .rodata\n.hidden ci_data\n"
#endif
__asm__(SECTION ".globl ci_data\n.balign 64\nci_data:\n.incbin \"data.bin\"\n.text");
#else
__declspec(align(64)) const unsigned char ci_data[] = {
#include "data.inc" /* CMake writes it */
};
#endif
