// Packs weights: a whole program, for clpool/device/packing.py. A work-item makes one element of one constant. It
// follows the steps of that constant's packing backwards, to the elements of the source that it comes from.
//
// table: the number of jobs; for each job, the number after its last element, and then for each, where its record is.
// A record has the words below. SOURCE and TARGET count in 128 bytes, and the rest of the places are in the table.
// A list of steps has three words for each axis, innermost first: its extent, the part of that which is not padding,
// and its stride before the step. An extent of 1 ends a step, and an extent of 0 ends the list.
enum { SOURCE, TARGET, ITEM_BYTES, TO_HALF, LATE_STEPS, TAPS, COLUMNS, MATRIX, EARLY_STEPS };
#define PADDING 0xFFFFFFFF

uint before_steps(global const uint *axis, uint index) {
    for (uint earlier = 0; axis[0]; axis += 3) {
        if (axis[0] == 1) {
            index = earlier, earlier = 0;
            continue;
        }
        const uint rest = index / axis[0], digit = index - rest * axis[0];
        if (digit >= axis[1]) return PADDING;
        index = rest, earlier += digit * axis[2];
    }
    return index;
}

kernel void run(const uint first, global const uint *table, global const uchar *sources, global uchar *weights) {
    const uint jobs = table[0], item = first + get_global_id(0);
    global const uint *const ends = table + 1;
    if (item >= ends[jobs - 1]) return;
    uint job = 0;
    for (uint last = jobs - 1; job < last;) {
        const uint middle = (job + last) / 2;
        if (item < ends[middle]) last = middle;
        else job = middle + 1;
    }
    global const uint *const record = table + ends[jobs + job];
    global const uchar *const source = sources + (size_t)record[SOURCE] * 128;
    global uchar *const target = weights + (size_t)record[TARGET] * 128;
    const uint index = item - (job ? ends[job - 1] : 0), at = before_steps(table + record[LATE_STEPS], index);
    const uint size = record[ITEM_BYTES], taps = record[TAPS];
    if (size != 4 && !record[TO_HALF]) {
        for (uint i = 0; i < size; i++) target[(size_t)index * size + i] = at == PADDING ? 0 : source[(size_t)at * size + i];
        return;
    }
    uint bits = 0;
    if (at != PADDING && !taps) bits = ((global const uint *)source)[at];
    if (at != PADDING && taps) {  // a row of the matrix, times a column of what the early steps made
        const uint columns = record[COLUMNS], row = at / columns;
        float sum = 0.0f;
        for (uint tap = 0; tap < taps; tap++) {
            const uint from = before_steps(table + record[EARLY_STEPS], tap * columns + at - row * columns);
            if (from != PADDING) sum += as_float(table[record[MATRIX] + row * taps + tap]) * ((global const float *)source)[from];
        }
        bits = as_uint(sum);
    }
    if (record[TO_HALF]) vstore_half(as_float(bits), index, (global half *)target);
    else ((global uint *)target)[index] = bits;
}
