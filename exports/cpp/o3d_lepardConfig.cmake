# For find_package(o3d_lepard), which gives the target o3d_lepard::o3d_lepard.
include(CMakeFindDependencyMacro)
find_dependency(onnxruntime 1.24)

if(NOT TARGET o3d_lepard::o3d_lepard)
  # conda-forge keeps the headers two folders deeper than its own target says.
  get_target_property(_o3d_lepard_hints onnxruntime::onnxruntime INTERFACE_INCLUDE_DIRECTORIES)
  find_path(O3D_LEPARD_ORT_HEADERS onnxruntime_cxx_api.h
    HINTS ${_o3d_lepard_hints} PATH_SUFFIXES core/session REQUIRED)
  add_library(o3d_lepard::o3d_lepard INTERFACE IMPORTED)
  target_include_directories(o3d_lepard::o3d_lepard INTERFACE ${CMAKE_CURRENT_LIST_DIR} ${O3D_LEPARD_ORT_HEADERS})
  target_compile_features(o3d_lepard::o3d_lepard INTERFACE cxx_std_20)
  target_link_libraries(o3d_lepard::o3d_lepard INTERFACE onnxruntime::onnxruntime)
  # It also needs its own libstdc++, which may be newer than the compiler's.
  get_target_property(_o3d_lepard_library onnxruntime::onnxruntime LOCATION)
  cmake_path(GET _o3d_lepard_library PARENT_PATH _o3d_lepard_libraries)
  target_link_directories(o3d_lepard::o3d_lepard INTERFACE ${_o3d_lepard_libraries})
endif()
