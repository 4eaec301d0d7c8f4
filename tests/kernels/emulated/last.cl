// This comes after the vendor's code, which may have set attributes for its own hardware.
#undef KERNEL_ATTRIBUTES
#define KERNEL_ATTRIBUTES EMULATION_ATTRIBUTES
