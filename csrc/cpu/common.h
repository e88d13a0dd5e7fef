// What library.c and matmul.c both start from.

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#include "vector.h"
#include "dtypes.h"
#include "tensor.h"
#include "product.h"
#include "scratch.h"
