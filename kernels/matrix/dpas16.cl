// DPAS in sub-groups of 16, as on Arc B-series cards. Lane l holds element l of each row of A.
typedef short8 right_fragment;
#include "matrix/dpas.cl"

INLINE right_fragment load_right(local const uint4 *at, const uint lane) {
    return as_short8(intel_sub_group_block_read_us8((local const ushort *)at));
}
