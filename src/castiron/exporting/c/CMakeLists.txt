# Rebuilds this folder's library and example with a C compiler alone:
#     cmake -S . -B build && cmake --build build && cmake --install build --prefix WHERE
# Another project can then find_package(@NAME@), and link @NAME@::@NAME@.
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

add_library(library SHARED @SOURCES@)
set_target_properties(library PROPERTIES OUTPUT_NAME @NAME@ EXPORT_NAME @NAME@)
add_library(@NAME@::@NAME@ ALIAS library)
target_compile_definitions(library PRIVATE CI_ON_GPU=@ON_GPU@)
target_include_directories(library PRIVATE src
    INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}> $<INSTALL_INTERFACE:include>)
target_link_libraries(library PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
@KERNEL_FLAGS@
add_executable(@NAME@_run main.c src/safetensors.c src/system.c)
target_link_libraries(@NAME@_run PRIVATE library Threads::Threads ${CMAKE_DL_LIBS})

if(MSVC) # it can't include a binary file
    file(READ src/data.bin data HEX)
    string(REGEX REPLACE "(................................)" "\\1\n" data "${data}")
    string(REGEX REPLACE "([0-9a-f][0-9a-f])" "0x\\1," data "${data}")
    file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/data.inc "${data}")
    target_include_directories(library PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
elseif(WIN32)
    set_target_properties(library PROPERTIES PREFIX "")
    target_link_options(library PRIVATE -static)
    target_link_options(@NAME@_run PRIVATE -static -municode)
else()
    target_link_libraries(library PRIVATE m)
    target_link_options(library PRIVATE LINKER:-z,noexecstack LINKER:-Bsymbolic)
    set_target_properties(@NAME@_run PROPERTIES INSTALL_RPATH "$ORIGIN/../lib" BUILD_RPATH_USE_ORIGIN ON)
endif()

# The library looks for its weights beside itself.
set(weights ${CMAKE_CURRENT_SOURCE_DIR}/@NAME@.safetensors)
if(EXISTS ${weights})
    add_custom_command(TARGET library POST_BUILD VERBATIM
        COMMAND ${CMAKE_COMMAND} -E copy_if_different ${weights} $<TARGET_FILE_DIR:library>)
    install(FILES ${weights} DESTINATION $<IF:$<BOOL:${WIN32}>,bin,lib>)
endif()
install(TARGETS library EXPORT package LIBRARY DESTINATION lib ARCHIVE DESTINATION lib RUNTIME DESTINATION bin)
install(TARGETS @NAME@_run DESTINATION bin)
install(FILES @NAME@.h DESTINATION include)
install(EXPORT package NAMESPACE @NAME@:: FILE @NAME@Config.cmake DESTINATION lib/cmake/@NAME@)
