#pragma once

#include <cstdint>

namespace stand_in {

template <class To, class From> To bit_cast(From from) { return __builtin_bit_cast(To, from); }

inline float from_bf16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

/// Rounds to nearest, ties to even. A NaN becomes the canonical one, as on the device.
inline uint16_t to_bf16(float value) {
    uint32_t bits = bit_cast<uint32_t>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace stand_in
