# The CPU kernels: one shared library, loaded through ctypes. Where it cannot be built, nxgraph
# installs without it and runs the portable HLO.
cmake_minimum_required(VERSION 3.20)
project(nxgraph LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32 OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|aarch64|arm64)$")
  message(WARNING "nxgraph's CPU kernels need GCC or Clang, on x86-64 or arm64: installing without them.")
  return()
endif()
enable_language(CXX)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.resources as r; print(r.files('jaxlib') / 'include')"
  OUTPUT_VARIABLE xla_headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# No contraction: a result must not depend on where the compiler chose to fuse a multiply and an add.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
include_directories(kernels)

file(GLOB plain CONFIGURE_DEPENDS kernels/*.cc kernels/calls/*.cc)
add_library(nxgraph_kernels MODULE ${plain})
target_include_directories(nxgraph_kernels SYSTEM PRIVATE "${xla_headers}")
target_link_libraries(nxgraph_kernels PRIVATE Threads::Threads)
install(TARGETS nxgraph_kernels LIBRARY DESTINATION nxgraph/native)

file(GLOB vectorised CONFIGURE_DEPENDS kernels/vectorised/*.cc)
file(GLOB linear CONFIGURE_DEPENDS kernels/vectorised/linear/*.cc)

function(add_build name sources flags)
  add_library(${name} OBJECT ${sources})
  target_compile_definitions(${name} PRIVATE NX_ISA=${name})
  target_compile_options(${name} PRIVATE ${flags})
  target_link_libraries(nxgraph_kernels PRIVATE ${name})
endfunction()

# Dot-product instructions change only the linear kernel. An old compiler builds without them.
include(CheckCXXCompilerFlag)
function(add_extension name flags)
  list(GET flags -1 newest)
  check_cxx_compiler_flag(${newest} has_${name})
  if(has_${name})
    add_build(${name} "${linear}" "${flags}")
    set_property(SOURCE kernels/dispatch.cc APPEND PROPERTY COMPILE_DEFINITIONS NX_HAS_${name})
  endif()
endfunction()

add_build(baseline "${vectorised};${linear}" "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_build(avx2 "${vectorised};${linear}" "${avx2}")
  add_build(avx512 "${vectorised};${linear}" "${avx512}")
  add_extension(avx2_vnni "${avx2};-mavxvnni")
  add_extension(avx512_vnni "${avx512};-mavx512vnni")
  add_extension(avx512_bf16 "${avx512};-mavx512vnni;-mavx512bf16")
else()
  add_extension(neon_dot -march=armv8.2-a+dotprod)
  add_extension(neon_bf16 -march=armv8.2-a+dotprod+bf16)
endif()

# Compiled programs are cached under this hash, so they never meet kernels of another version.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS kernels/*.cc kernels/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  file(SHA256 "${source}" file_hash)
  string(SHA256 sources_hash "${sources_hash}${file_hash}")
endforeach()
set_property(SOURCE kernels/dispatch.cc APPEND PROPERTY COMPILE_DEFINITIONS NX_SOURCES_HASH="${sources_hash}")
