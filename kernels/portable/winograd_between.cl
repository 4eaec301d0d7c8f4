// The last of one layer's Winograd steps, and the first of the next layer's; see patch.cl.
//
// A work-group takes SHARE pairs of channels of one position, with a work-item for each pair in each patch. EPILOGUE
// leaves the next layer's input in `kept`, from where it goes to the `map` in local memory.
#define FINISH(result, position, g, point, j) {                          \
    float2 kept;                                                         \
    EPILOGUE(result, position, g, point, j);                             \
    map[(point) * SHARE] = kept;                                         \
}
#define FROM_MAP(target, position, y, x, j) \
    target = (y) - 1 < HEIGHT && (x) - 1 < WIDTH ? map[(((y) - 1) * WIDTH + (x) - 1) * SHARE] : (float2)0.0f

local float2 *const map = (local float2 *)scratch + (uint)THREAD % SHARE;  // [HEIGHT][WIDTH][SHARE]
const uint patch = (uint)THREAD / SHARE, position = (uint)group / CEIL(CHUNKS, SHARE);
const uint j = (uint)group % CEIL(CHUNKS, SHARE) * SHARE + (uint)THREAD % SHARE;
const bool is_chunk = CHUNKS % SHARE == 0 || j < CHUNKS;
if (is_chunk) TRANSFORM_BACK(FINISH)
barrier(CLK_LOCAL_MEM_FENCE);
if (is_chunk) TRANSFORM_FORWARD(FROM_MAP)
