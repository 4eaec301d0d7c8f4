// The first of Winograd's three steps. A work-item transforms two channels of one patch of ELEMENT; see patch.cl.
const uint item = group * THREADS + THREAD, j = item % CHUNKS;
const uint patch = item / CHUNKS % PATCHES, position = item / (CHUNKS * PATCHES);
if (position < rows) TRANSFORM_FORWARD(ELEMENT)
