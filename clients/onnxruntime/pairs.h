/* Lists of keys and values, for a model's metadata, options' entries, and the program's own use. */

struct OrtKeyValuePairs {
    char **keys, **values;
    size_t count;
};

/* `count` if the key is not there. */
static size_t find_key(const OrtKeyValuePairs *pairs, const char *key) {
    size_t i = 0;
    while (i < pairs->count && strcmp(or_empty(pairs->keys[i]), or_empty(key))) i++;
    return i;
}

static OrtStatus *set_pair(OrtKeyValuePairs *pairs, const char *key, const char *value) {
    size_t i = find_key(pairs, key), key_count = pairs->count;
    if (i == pairs->count) {
        TRY(EXTEND(pairs->keys, key_count));
        TRY(EXTEND(pairs->values, pairs->count));
        TRY(set_string(&pairs->keys[i], key));
    }
    return set_string(&pairs->values[i], value);
}

static OrtStatus *copy_pairs(OrtKeyValuePairs *to, const OrtKeyValuePairs *from) {
    for (size_t i = 0; i < from->count; i++) TRY(set_pair(to, from->keys[i], from->values[i]));
    return NULL;
}

static void free_pairs(OrtKeyValuePairs *pairs) {
    for (size_t i = 0; i < pairs->count; i++) free(pairs->keys[i]), free(pairs->values[i]);
    free(pairs->keys);
    free(pairs->values);
}

static void CreateKeyValuePairs(OrtKeyValuePairs **out) { *out = calloc(1, sizeof **out); }

static void AddKeyValuePair(OrtKeyValuePairs *pairs, const char *key, const char *value) {
    ReleaseStatus(set_pair(pairs, key, value));
}

static const char *GetKeyValue(const OrtKeyValuePairs *pairs, const char *key) {
    size_t i = find_key(pairs, key);
    return i < pairs->count ? pairs->values[i] : NULL;
}

static void GetKeyValuePairs(const OrtKeyValuePairs *pairs, const char *const **keys, const char *const **values,
                             size_t *count) {
    *keys = (const char *const *)pairs->keys;
    *values = (const char *const *)pairs->values;
    *count = pairs->count;
}

static void RemoveKeyValuePair(OrtKeyValuePairs *pairs, const char *key) {
    size_t i = find_key(pairs, key);
    if (i == pairs->count) return;
    free(pairs->keys[i]);
    free(pairs->values[i]);
    pairs->keys[i] = pairs->keys[--pairs->count];
    pairs->values[i] = pairs->values[pairs->count];
}

static void ReleaseKeyValuePairs(OrtKeyValuePairs *pairs) {
    if (pairs) free_pairs(pairs);
    free(pairs);
}
