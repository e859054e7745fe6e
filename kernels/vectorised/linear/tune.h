#ifndef NX_LOCALITY
#define NX_LOCALITY 3
#endif
#ifndef NX_LEAD
#define NX_LEAD 768
#endif
#ifndef NX_UA
#define NX_UA 5
#endif
#ifndef NX_WIDEN
#define NX_WIDEN 12
#endif
#ifndef NX_I8U
#define NX_I8U "GCC unroll 4"
#endif
#ifndef NX_I4U
#define NX_I4U "GCC unroll 1"
#endif
#ifndef NX_BLOCK
#define NX_BLOCK 96
#endif
