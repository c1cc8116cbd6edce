// Takes the place of cuRAND on a machine that lacks it. PyTorch no longer brings it, and it is too large to pack.
//
// candle sets a generator up with each device, and Gavel never draws from it. These are all that the backend
// imports, so a backend that did draw would fail to load with this library.

enum { SUCCESS = 0 };

int curandCreateGenerator(void **generator, int kind) {
    static int nothing;
    *generator = &nothing;
    return SUCCESS;
}

int curandDestroyGenerator(void *generator) { return SUCCESS; }

int curandSetPseudoRandomGeneratorSeed(void *generator, unsigned long long seed) { return SUCCESS; }

int curandSetStream(void *generator, void *stream) { return SUCCESS; }
