/* ---- The JSON of calls and replies. A value is a pointer to its first character, or NULL if it is missing. ---- */

static inline const char *clpool_json_space_(const char *at) { return at + strspn(at, " \t\r\n"); }

static inline const char *clpool_json_end_(const char *at) {
    int depth = 0;
    if (!strchr("\"[{", *at)) return at + strcspn(at, ",]} \t\r\n");
    while (*at) {
        if (*at == '"')
            for (at++; *at && *at != '"'; at++) at += *at == '\\' && at[1];
        else
            depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
        if (*at) at++;
        if (!depth) break;
    }
    return at;
}

/* These two go through an array's items, or through an object's keys and values in turn. */
static inline const char *clpool_json_first_(const char *parent) {
    const char *at = parent && (*parent == '[' || *parent == '{') ? clpool_json_space_(parent + 1) : "";
    return strchr("]}", *at) ? NULL : at;
}

static inline const char *clpool_json_next_(const char *item) {
    const char *at = item ? clpool_json_space_(clpool_json_end_(item)) : "";
    return *at == ',' || *at == ':' ? clpool_json_space_(at + 1) : NULL;
}

static inline uint32_t clpool_json_count_(const char *parent) {
    uint32_t count = 0;
    for (const char *item = clpool_json_first_(parent); item; item = clpool_json_next_(item)) count++;
    return count;
}

static inline const char *clpool_json_member_(const char *object, const char *key) {
    size_t size = strlen(key);
    for (const char *at = clpool_json_first_(object); at; at = clpool_json_next_(clpool_json_next_(at)))
        if (*at == '"' && !strncmp(at + 1, key, size) && at[size + 1] == '"') return clpool_json_next_(at);
    return NULL;
}

static inline uint32_t clpool_json_word_(const char *value) { return value ? (uint32_t)strtoul(value, NULL, 10) : 0; }

/* Copies a string's text, or any other value as it stands, to `*room`, and moves that on. It takes at most one byte
 * more than the JSON. The server writes UTF-8, and uses \u only for control characters. */
static inline const char *clpool_json_text_(const char *value, char **room) {
    static const char escapes[] = "bfnrt", meanings[] = "\b\f\n\r\t";
    if (!value) return "";
    const char *text = *room, *end = clpool_json_end_(value);
    int quoted = *value == '"';
    for (const char *at = value + quoted; at < end - quoted; at++) {
        char next = *at;
        if (quoted && next == '\\') {
            const char *escape = strchr(escapes, next = *++at);
            if (escape) next = meanings[escape - escapes];
            if (next == 'u' && end - at > 4) {
                char digits[] = {at[3], at[4], 0};
                next = (char)strtoul(digits, NULL, 16);
                at += 4;
            }
        }
        *(*room)++ = next;
    }
    *(*room)++ = 0;
    return text;
}

/* Appends `,"key":"text"`. Returns whether there was memory for it. */
static inline int clpool_json_add_(clpool_buffer_ *json, const char *key, const char *text) {
    int fits = clpool_append_(json, ",\"", 2) && clpool_append_(json, key, strlen(key)) &&
               clpool_append_(json, "\":\"", 3);
    for (; fits && *text; text++) {
        char escape[8];
        snprintf(escape, sizeof escape, "\\u%04x", (uint8_t)*text);
        int special = (uint8_t)*text < ' ' || *text == '"' || *text == '\\';
        fits = special ? clpool_append_(json, escape, 6) : clpool_append_(json, text, 1);
    }
    return fits && clpool_append_(json, "\"", 1);
}
