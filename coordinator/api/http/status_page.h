// The page at "/", which is built from the files in status_page/.

#ifndef ANYSHARD_COORDINATOR_API_HTTP_STATUS_PAGE_H_
#define ANYSHARD_COORDINATOR_API_HTTP_STATUS_PAGE_H_

#include "coordinator/api/http/message.h"

namespace anyshard::api {

// The same for every server and caller, so it needs no key. Its policy lets a
// browser run the page's own script and style, and call this server only.
HttpResponse StatusPage();

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_HTTP_STATUS_PAGE_H_
