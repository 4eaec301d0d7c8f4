// Intel's CPU runtime has real sub-groups, shuffles and block reads. Optimised, each kernel would take seconds to build.
#define EMULATION_ATTRIBUTES __attribute__((intel_reqd_sub_group_size(SUBGROUP), optnone, noinline))
#define SHUFFLE(x, lane) intel_sub_group_shuffle(x, lane)
