/* Classifies an image with a ResNet, and no Python. It needs stb's headers: libstb-dev on Debian.

     kiln compile hf:microsoft/resnet-50 -o resnet.so --input pixel_values=1x3x224x224
     cc classify.c ./resnet.so -I. -lm -o classify
     ./classify photo.jpg
*/
#include <stdio.h>

#define STB_IMAGE_IMPLEMENTATION
#include <stb/stb_image.h>

#include "resnet.h"

enum { SIDE = 224, CHANNELS = 3, BEST = 5 };
static const float CROP = 0.875f, MEAN[] = {0.485f, 0.456f, 0.406f}, DEVIATION[] = {0.229f, 0.224f, 0.225f};
static float input[CHANNELS][SIDE][SIDE];

/* Takes the middle square of the image. Each input value is the mean of the pixels under it. */
static void fill_input(const unsigned char *pixels, int width, int height) {
    float step = CROP * (width < height ? width : height) / SIDE;
    float left = (width - step * SIDE) / 2, top = (height - step * SIDE) / 2;
    for (int channel = 0; channel < CHANNELS; channel++)
        for (int y = 0; y < SIDE; y++)
            for (int x = 0; x < SIDE; x++) {
                float sum = 0, count = 0;
                for (int row = top + y * step; row < top + (y + 1) * step; row++)
                    for (int column = left + x * step; column < left + (x + 1) * step; column++)
                        sum += pixels[((size_t)row * width + column) * CHANNELS + channel], count++;
                input[channel][y][x] = (sum / count / 255 - MEAN[channel]) / DEVIATION[channel];
            }
}

static void print_best(float *logits, int64_t classes) {
    for (int place = 0; place < BEST && place < classes; place++) {
        int best = 0;
        for (int i = 1; i < classes; i++)
            if (logits[i] > logits[best]) best = i;
        printf("class %d: %.3f\n", best, logits[best]);
        logits[best] = -INFINITY;
    }
}

int main(int count, char **arguments) {
    int width, height;
    if (count != 2) return fputs("usage: classify IMAGE\n", stderr), 2;
    unsigned char *pixels = stbi_load(arguments[1], &width, &height, NULL, CHANNELS);
    if (!pixels) return fprintf(stderr, "cannot read %s: %s\n", arguments[1], stbi_failure_reason()), 1;
    fill_input(pixels, width, height);
    stbi_image_free(pixels);

    resnet *model;
    kiln_tensor image = {input, KILN_F32, 4, {1, CHANNELS, SIDE, SIDE}}, logits;
    const char *error = resnet_open(&model, 0);
    if (!error) error = resnet_main(model, &image, &logits);
    if (error) fprintf(stderr, "%s\n", error);
    else print_best(logits.data, logits.shape[1]);
    resnet_close(model);
    return error != NULL;
}
