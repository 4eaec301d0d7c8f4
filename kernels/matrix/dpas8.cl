// DPAS in sub-groups of 8, as on Arc A-series cards. Lane l holds elements 2 l and 2 l + 1 of each row of A.
typedef int8 right_fragment;
#include "matrix/dpas.cl"

INLINE right_fragment load_right(local const uint4 *at, const uint lane) {
    return as_int8(intel_sub_group_block_read8((local const uint *)at));
}
