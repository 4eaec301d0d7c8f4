// The last of Winograd's three steps. A work-item turns two channels of one patch's products into points of the map,
// and finishes them; see patch.cl.
const uint item = group * THREADS + THREAD, j = item % CHUNKS;
const uint patch = item / CHUNKS % PATCHES, position = item / (CHUNKS * PATCHES);
if (position < rows) TRANSFORM_BACK(EPILOGUE)
