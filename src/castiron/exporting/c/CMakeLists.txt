# Rebuilds this folder's library and example with a C compiler alone:
#     cmake -S . -B build && cmake --build build && cmake --install build --prefix WHERE
# Another project can then find_package(@NAME@), and link @NAME@::@NAME@. add_subdirectory gives that too.
cmake_minimum_required(VERSION 3.16)
project(@NAME@ C)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

if(MSVC AND NOT @ON_GPU@)
    message(FATAL_ERROR "CPU kernels need gcc or clang. A host built with MSVC can use the DLL that they make.")
endif()

add_library(@NAME@_library SHARED @SOURCES@)
set_target_properties(@NAME@_library PROPERTIES OUTPUT_NAME @NAME@ EXPORT_NAME @NAME@)
add_library(@NAME@::@NAME@ ALIAS @NAME@_library)
target_compile_definitions(@NAME@_library PRIVATE CI_ON_GPU=@ON_GPU@)
target_include_directories(@NAME@_library PRIVATE src
    INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}> $<INSTALL_INTERFACE:include>)
target_link_libraries(@NAME@_library PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
@KERNEL_FLAGS@
add_executable(@NAME@_run main.c src/safetensors.c src/system.c)
target_link_libraries(@NAME@_run PRIVATE @NAME@_library Threads::Threads ${CMAKE_DL_LIBS})

if(MSVC) # it can't include a binary file
    file(READ src/data.bin data HEX)
    string(REGEX REPLACE "(................................)" "\\1\n" data "${data}")
    string(REGEX REPLACE "([0-9a-f][0-9a-f])" "0x\\1," data "${data}")
    file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/data.inc "${data}")
    target_include_directories(@NAME@_library PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
elseif(WIN32)
    set_target_properties(@NAME@_library PROPERTIES PREFIX "")
    target_link_options(@NAME@_library PRIVATE -static)
    target_link_options(@NAME@_run PRIVATE -static -municode)
else()
    target_link_libraries(@NAME@_library PRIVATE m)
    target_link_options(@NAME@_library PRIVATE LINKER:-z,noexecstack LINKER:-Bsymbolic)
    set_target_properties(@NAME@_run PROPERTIES INSTALL_RPATH "$ORIGIN/../lib" BUILD_RPATH_USE_ORIGIN ON)
endif()

# The library looks for its weights beside itself.
set(weights ${CMAKE_CURRENT_SOURCE_DIR}/@NAME@.safetensors)
if(EXISTS ${weights})
    add_custom_command(TARGET @NAME@_library POST_BUILD VERBATIM
        COMMAND ${CMAKE_COMMAND} -E copy_if_different ${weights} $<TARGET_FILE_DIR:@NAME@_library>)
    install(FILES ${weights} DESTINATION $<IF:$<BOOL:${WIN32}>,bin,lib>)
endif()
install(TARGETS @NAME@_library EXPORT @NAME@ LIBRARY DESTINATION lib ARCHIVE DESTINATION lib RUNTIME DESTINATION bin)
install(TARGETS @NAME@_run DESTINATION bin)
install(FILES @NAME@.h DESTINATION include)
install(EXPORT @NAME@ NAMESPACE @NAME@:: FILE @NAME@Config.cmake DESTINATION lib/cmake/@NAME@)
