// Calls the `main` of the library MODEL on the file "inputs", and writes the file "outputs".
// Its arguments are the number of inputs, and the bytes of an element of each output.
#include <stdio.h>
#include <stdlib.h>

#include HEADER

#define JOINED(prefix, word) prefix##_##word
#define NAMED(prefix, word) JOINED(prefix, word)

int main(int count, char **arguments) {
    kiln_tensor inputs[16], outputs[16];
    FILE *from = fopen("inputs", "rb"), *to = fopen("outputs", "wb");
    for (int i = 0; i < atoi(arguments[1]); i++) {
        size_t bytes;
        if (!fread(&inputs[i], sizeof inputs[i], 1, from) || !fread(&bytes, 8, 1, from)) return 2;
        if (fread(inputs[i].data = malloc(bytes), 1, bytes, from) != bytes) return 2;
    }
    MODEL *model;
    const char *error = NAMED(MODEL, open)(&model, 2);
    if (error || (error = NAMED(MODEL, main)(model, inputs, outputs))) return puts(error), 1;
    for (int i = 0; i < count - 2; i++) {
        size_t bytes = atoi(arguments[i + 2]);
        for (int axis = 0; axis < outputs[i].rank; axis++) bytes *= outputs[i].shape[axis];
        fwrite(&outputs[i], sizeof outputs[i], 1, to);
        fwrite(outputs[i].data, 1, bytes, to);
    }
    NAMED(MODEL, close)(model);
    return fclose(to);
}
