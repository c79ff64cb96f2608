/* Keeps the table's promises about events and streams on a driver that does not make them.
 *
 * HIP leaves it undefined to record an event whose last recording has not happened yet. ACL forbids
 * destroying an event that something still waits for, or a stream that has work. So each recording
 * of an event here takes an idle event of the driver's. The one before it retires, and serves again
 * once it has happened and its waiters have passed. */
#ifndef EBB_DRIVER_RETIRING_H
#define EBB_DRIVER_RETIRING_H

#include "driver/driver.h"

/* Puts a table in front of the device's own, until it closes. False if there is no memory. */
bool ebb_retiring_install(ebb_driver *device);

#endif
