// The dropout hash, for CPU and CUDA code. gtscale/kernels/hashing.py defines it.
#pragma once

#ifdef __CUDACC__
#define GTSCALE_INLINE __device__ __forceinline__
#else
#define GTSCALE_INLINE static inline __attribute__((always_inline))
#endif

namespace gtscale {

// The finaliser of MurmurHash3. Word is an unsigned 32-bit integer or a vector of them.
template <class Word> GTSCALE_INLINE Word mix(Word x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

// The part of the hash that all channels of a node or edge share.
GTSCALE_INLINE unsigned hash_seed(unsigned long long key, unsigned long long id) {
  return mix(mix(unsigned(id ^ key)) + unsigned(id >> 32) + unsigned(key >> 32));
}

// An element is kept when these 24 bits are at least the threshold.
template <class Word> GTSCALE_INLINE Word hash_bits(Word seed, Word channel) {
  return mix<Word>(seed + channel * 0x9E3779B9u) >> 8;
}

} // namespace gtscale
