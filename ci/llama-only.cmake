# Included by llama.cpp's project(): builds the one library that Strata calls, as fast as it can.
set(LLAMA_BUILD_COMMON OFF)

function(compile_llama_quickly)
  # The arithmetic lies in ggml, which stays fully optimised.
  target_compile_options(llama PRIVATE -Og)
  target_precompile_headers(llama PRIVATE
    <algorithm> <array> <cmath> <functional> <map> <memory> <regex> <set> <sstream> <string>
    <unordered_map> <unordered_set> <vector>)
endfunction()
cmake_language(DEFER CALL compile_llama_quickly)
