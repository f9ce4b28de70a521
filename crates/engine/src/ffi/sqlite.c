/* SQLite's source as it is published, and one function that its interface lacks. */

#include "sqlite3.c"

/* Triggers save, set and restore these counts, so a session that borrows a connection must bring its own. */
void dolerite_set_changes(sqlite3 *db, sqlite3_int64 changes, sqlite3_int64 total_changes) {
    db->nChange = changes;
    db->nTotalChange = total_changes;
}
