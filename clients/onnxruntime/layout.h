/* Where the positions lie in one of a model's tensors. clpool's own tensors always lead with them. */

/* In memory, the tensor is [outer][positions][inner]. */
typedef struct {
    Shape shape;  /* for one position */
    bool batched; /* if not, the one tensor holds for all positions */
    size_t axis, outer, inner;
} Layout;

/* From a text such as "2,3xNx64,8", which is the server's metadata for a tensor that does not lead with the batch. */
static void parse_layout(const char *text, Layout *layout) {
    size_t elements = 1;
    for (const char *at = text; *at && layout->shape.rank < MAX_RANK; at += *at == ',') {
        int64_t *extent = &layout->shape.extents[layout->shape.rank];
        for (*extent = 1; *at && *at != ','; at += strcspn(at, "x,"), at += *at == 'x') {
            int64_t factor = *at == 'N' ? 1 : strtoll(at, NULL, 10);
            if (*at == 'N') layout->batched = true, layout->axis = layout->shape.rank, layout->outer = elements;
            *extent *= factor;
            elements *= (size_t)factor;
        }
        layout->shape.rank++;
    }
}

static OrtStatus *read_layout(const clpool_details *details, const clpool_tensor *tensor, Layout *layout) {
    const char *text = NULL;
    for (uint32_t i = 0; i < details->metadata_count; i++) {
        const clpool_entry *entry = &details->metadata[i];
        if (!strncmp(entry->key, "layout.", 7) && !strcmp(entry->key + 7, tensor->name)) text = entry->value;
    }
    *layout = (Layout){.shape = {!text, {1}}, .batched = !text, .outer = 1};
    if (text) parse_layout(text, layout);
    for (uint32_t i = 0; !text && i < tensor->rank && layout->shape.rank < MAX_RANK; i++)
        layout->shape.extents[layout->shape.rank++] = tensor->shape[i];
    if (count_elements(&layout->shape) != (int64_t)tensor->elements || !layout->outer)
        return fail(ORT_INVALID_GRAPH, "cannot tell where the batch lies in %s", tensor->name);
    layout->inner = tensor->elements / layout->outer;
    return NULL;
}

static Shape shape_for(const Layout *layout, int64_t rows) {
    Shape shape = layout->shape;
    if (layout->batched) shape.extents[layout->axis] = rows == FREE ? FREE : shape.extents[layout->axis] * rows;
    return shape;
}
