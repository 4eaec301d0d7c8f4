/* Reads protobuf's wire format. Reading stops at damage, which the server then reports. */

typedef struct {
    const char *at, *end;
} Bytes;

typedef struct {
    uint64_t number;
    uint64_t integer;
    Bytes content; /* of a string or a message */
    Bytes whole;   /* with its tag */
} Field;

static size_t count_of(Bytes bytes) { return (size_t)(bytes.end - bytes.at); }

static bool read_varint(Bytes *bytes, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && bytes->at < bytes->end; shift += 7) {
        *value |= (uint64_t)(*bytes->at & 0x7f) << shift;
        if (!(*bytes->at++ & 0x80)) return true;
    }
    return false;
}

/* Takes the next field off the message. At damage, it leaves the message as it is. */
static bool next_field(Bytes *message, Field *field) {
    enum { VARINT = 0, FIXED64 = 1, SIZED = 2, FIXED32 = 5 };
    Bytes rest = *message;
    uint64_t tag, integer = 0;
    if (!read_varint(&rest, &tag)) return false;
    uint64_t wire = tag & 7, size = wire == FIXED64 ? 8 : wire == FIXED32 ? 4 : 0;
    if (!size && !(wire == VARINT ? read_varint(&rest, &integer) : wire == SIZED && read_varint(&rest, &size)))
        return false;
    if (size > count_of(rest)) return false;
    *field = (Field){tag >> 3, integer, {rest.at, rest.at + size}, {message->at, rest.at + size}};
    message->at = rest.at + size;
    return true;
}

static bool next_numbered(Bytes *message, uint64_t number, Field *field) {
    while (next_field(message, field))
        if (field->number == number) return true;
    return false;
}

/* All zeros if the message lacks it. */
static Field find_field(Bytes message, uint64_t number) {
    Field field;
    return next_numbered(&message, number, &field) ? field : (Field){0};
}

static OrtStatus *read_text(Bytes message, uint64_t number, char **out) {
    Bytes text = find_field(message, number).content;
    return set_text(out, text.at, count_of(text));
}

/* From the repeated field of that number, whose messages have a key and a value. */
static OrtStatus *read_pairs(Bytes message, uint64_t number, OrtKeyValuePairs *pairs) {
    OrtStatus *status = NULL;
    char *key = NULL, *value = NULL;
    for (Field pair; !status && next_numbered(&message, number, &pair);)
        if (!(status = read_text(pair.content, 1, &key)) && !(status = read_text(pair.content, 2, &value)))
            status = set_pair(pairs, key, value);
    free(key);
    free(value);
    return status;
}
