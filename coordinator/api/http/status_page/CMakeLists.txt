# Joins the page's three sources into one string for ../status_page.cc, with the
# hashes by which its Content-Security-Policy admits the script and the style.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  page.css page.html page.js)
file(READ page.css style)
file(READ page.js script)
file(READ page.html page)
string(SHA256 style_sha256 "${style}")
string(SHA256 script_sha256 "${script}")
string(CONFIGURE "${page}" page @ONLY)
file(CONFIGURE OUTPUT status_page.inc @ONLY CONTENT [[
constexpr absl::string_view kStyleSha256 = "@style_sha256@";
constexpr absl::string_view kScriptSha256 = "@script_sha256@";
constexpr absl::string_view kPage = R"page(@page@)page";
]])

anyshard_library(status_page SOURCES ../status_page.cc PUBLIC anyshard_base
  PRIVATE Boost::headers)
target_include_directories(anyshard_status_page
  PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
