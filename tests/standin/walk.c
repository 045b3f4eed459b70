/* Walks the buffers in a STANDIN_DUMP file with NVIDIA's own libcupti, which needs no GPU for it.
 * Prints the kind of each record, and fails if a buffer does not end where its last record does. */
#include <cupti.h>
#include <stdio.h>
#include <stdlib.h>

static CUptiResult count(uint8_t *buffer, size_t bytes, size_t *records, FILE *kinds) {
    CUpti_Activity *record = NULL;
    CUptiResult result;
    for (*records = 0; !(result = cuptiActivityGetNextRecord(buffer, bytes, &record)); ++*records)
        if (kinds)
            fprintf(kinds, "%d\n", record->kind);
    return result;
}

int main(void) {
    size_t bytes, whole, cut;
    while (fread(&bytes, sizeof bytes, 1, stdin)) {
        uint8_t *buffer = malloc(bytes);
        if (!buffer || !fread(buffer, bytes, 1, stdin))
            return 2;
        CUptiResult result = count(buffer, bytes, &whole, stdout);
        count(buffer, bytes - 1, &cut, NULL);
        if (result != CUPTI_ERROR_MAX_LIMIT_REACHED || cut + 1 != whole) {
            fprintf(stderr, "result %d after %zu records in %zu bytes\n", result, whole, bytes);
            return 1;
        }
        free(buffer);
    }
    return 0;
}
