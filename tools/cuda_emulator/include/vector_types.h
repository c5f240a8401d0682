// Stand-ins for CUDA's vector types, with the same sizes and alignments.

#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_VECTOR_TYPES_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_VECTOR_TYPES_H_

#define ANYSHARD_VECTORS(name, T)                                    \
  struct alignas(2 * sizeof(T)) name##2 {                            \
    T x, y;                                                          \
  };                                                                 \
  struct name##3 {                                                   \
    T x, y, z;                                                       \
  };                                                                 \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 {       \
    T x, y, z, w;                                                    \
  };                                                                 \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }         \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

ANYSHARD_VECTORS(char, signed char)
ANYSHARD_VECTORS(uchar, unsigned char)
ANYSHARD_VECTORS(short, short)
ANYSHARD_VECTORS(ushort, unsigned short)
ANYSHARD_VECTORS(int, int)
ANYSHARD_VECTORS(uint, unsigned)
ANYSHARD_VECTORS(longlong, long long)
ANYSHARD_VECTORS(ulonglong, unsigned long long)
ANYSHARD_VECTORS(float, float)
ANYSHARD_VECTORS(double, double)
#undef ANYSHARD_VECTORS

struct dim3 {
  constexpr dim3(unsigned vx = 1, unsigned vy = 1, unsigned vz = 1)
      : x(vx), y(vy), z(vz) {}
  unsigned x, y, z;
};

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_VECTOR_TYPES_H_
