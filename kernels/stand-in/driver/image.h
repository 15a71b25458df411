// What a module's image says about its kernels. The code in it is never run.
#pragma once

#include <optional>
#include <string>

namespace stand_in {

class Image {
  public:
    /// Chooses, from PTX text or an uncompressed fatbin, the code that the driver would for the device.
    Image(const void* data, unsigned capability);

    /// The kernel's static shared memory, if the image has the kernel. PTX does not say, and gives 0.
    std::optional<unsigned> static_shared_bytes(const std::string& kernel) const;

  private:
    void choose_from_fatbin(const char* fatbin, unsigned capability);

    std::string code;
    bool is_cubin = false;
    unsigned architecture = 0;
};

}  // namespace stand_in
