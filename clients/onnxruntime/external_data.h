/* Copies a model with its external data inside it, since a shared server cannot open the program's files. */

typedef enum { OTHER, MODEL, GRAPH, NODE, ATTRIBUTE, TENSOR } Message;

enum { MAX_DEPTH = 100, LENGTH_BYTES = 5 };

/* The kind of message in a field, where that can lead to a tensor. */
static Message kind_of_field(Message parent, uint64_t number) {
    if (parent == MODEL && number == MODEL_GRAPH) return GRAPH;
    if (parent == GRAPH) return number == GRAPH_NODE ? NODE : number == GRAPH_INITIALIZER ? TENSOR : OTHER;
    if (parent == NODE && number == NODE_ATTRIBUTE) return ATTRIBUTE;
    if (parent == ATTRIBUTE) return number == ATTRIBUTE_TENSOR ? TENSOR : number == ATTRIBUTE_GRAPH ? GRAPH : OTHER;
    return OTHER;
}

/* A field's length is written once it is known, so it has a fixed width. Protobuf allows a varint to be padded. */
static OrtStatus *begin_field(Buffer *to, uint64_t number, size_t *start) {
    char head[1 + LENGTH_BYTES] = {(char)(number << 3 | 2)};
    *start = to->size + sizeof head;
    return append(to, head, sizeof head);
}

static OrtStatus *end_field(Buffer *to, size_t start) {
    size_t size = to->size - start;
    for (size_t i = 0; i < LENGTH_BYTES; i++)
        to->data[start - LENGTH_BYTES + i] = (char)((size >> 7 * i & 0x7f) | (i + 1 < LENGTH_BYTES ? 0x80 : 0));
    return to->size > INT32_MAX ? fail(ORT_INVALID_GRAPH, "the model and its external data are over 2 GB") : NULL;
}

static bool leaves_folder(const char *path) {
    for (const char *part = path; *part; part += strcspn(part, SEPARATORS), part += *part != 0)
        if (strcspn(part, SEPARATORS) == 2 && !strncmp(part, "..", 2)) return true;
    return is_absolute(path);
}

static OrtStatus *append_raw_data(Buffer *to, const OrtKeyValuePairs *place, const char *folder, Buffer *path) {
    const char *location = or_empty(GetKeyValue(place, "location")), *length = GetKeyValue(place, "length");
    int64_t offset = strtoll(or_empty(GetKeyValue(place, "offset")), NULL, 10);
    size_t start;
    if (leaves_folder(location))
        return fail(ORT_INVALID_GRAPH, "the external data %s must lie in the model's folder or below it", location);
    TRY(append_string(path, folder));
    TRY(append_string(path, *folder ? "/" : ""));
    TRY(append_string(path, location));
    TRY(begin_field(to, TENSOR_RAW_DATA, &start));
    TRY(append_file(to, path->data, offset, length ? strtoll(length, NULL, 10) : -1));
    return end_field(to, start);
}

static OrtStatus *append_tensor_data(Buffer *to, Bytes tensor, const char *folder) {
    OrtKeyValuePairs place = {0};
    Buffer path = {0};
    OrtStatus *status = read_pairs(tensor, TENSOR_EXTERNAL_DATA, &place);
    if (!status) status = append_raw_data(to, &place, folder, &path);
    free_pairs(&place);
    free(path.data);
    return status;
}

static OrtStatus *append_whole(Buffer *to, Bytes message, Message kind, const char *folder, int depth) {
    bool external = kind == TENSOR && find_field(message, TENSOR_DATA_LOCATION).integer;
    Bytes rest = message;
    for (Field field; next_field(&rest, &field);) {
        Message inner = depth < MAX_DEPTH ? kind_of_field(kind, field.number) : OTHER;
        size_t start;
        if (inner != OTHER) {
            TRY(begin_field(to, field.number, &start));
            TRY(append_whole(to, field.content, inner, folder, depth + 1));
            TRY(end_field(to, start));
        } else if (!external || (field.number != TENSOR_EXTERNAL_DATA && field.number != TENSOR_DATA_LOCATION)) {
            TRY(append(to, field.whole.at, count_of(field.whole)));
        }
    }
    if (external) TRY(append_tensor_data(to, message, folder));
    return append(to, rest.at, count_of(rest)); /* any damage, for the server to find */
}
