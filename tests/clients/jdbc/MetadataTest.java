import java.sql.Connection;
import java.sql.DatabaseMetaData;
import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;

/** JDBC's DatabaseMetaData, which is all that many tools know of a schema. */
public class MetadataTest {
    static final String URL = "jdbc:postgresql://%s:%s/%s?user=%s".formatted(
            System.getenv("PGHOST"), System.getenv("PGPORT"), System.getenv("PGDATABASE"), System.getenv("PGUSER"));
    static final String SCHEMA = """
        CREATE TABLE author (id SERIAL PRIMARY KEY, name TEXT NOT NULL, born DATE, UNIQUE (born, name));
        CREATE TABLE book (title TEXT, author INTEGER REFERENCES author ON DELETE CASCADE,
            price NUMERIC(8, 2) DEFAULT 0, ok BOOLEAN, PRIMARY KEY (author, title));
        CREATE INDEX by_price ON book (price DESC, lower(title)) WHERE ok;
        CREATE VIEW cheap AS SELECT title FROM book WHERE ok""";

    public static void main(String[] arguments) throws SQLException {
        try (Connection db = DriverManager.getConnection(URL)) {
            db.setAutoCommit(false);
            db.createStatement().execute(SCHEMA);
            DatabaseMetaData about = db.getMetaData();
            tablesAndColumns(about);
            keysAndIndexes(about);
            theServer(about);
        }
    }

    static void tablesAndColumns(DatabaseMetaData about) throws SQLException {
        expect("app public author TABLE, app public book TABLE, app public cheap VIEW",
                about.getTables(null, "public", "%", new String[] {"TABLE", "VIEW"}),
                "TABLE_CAT", "TABLE_SCHEM", "TABLE_NAME", "TABLE_TYPE");
        expect("id int8 NO YES, name text NO NO, born date YES NO", about.getColumns(null, "public", "author", "%"),
                "COLUMN_NAME", "TYPE_NAME", "IS_NULLABLE", "IS_AUTOINCREMENT");
        expect("3 8 2 0", about.getColumns(null, null, "book", "pr%"),
                "ORDINAL_POSITION", "COLUMN_SIZE", "DECIMAL_DIGITS", "COLUMN_DEF");
    }

    static void keysAndIndexes(DatabaseMetaData about) throws SQLException {
        expect("book_pkey 1 author, book_pkey 2 title", about.getPrimaryKeys(null, "public", "book"),
                "PK_NAME", "KEY_SEQ", "COLUMN_NAME");
        expect("id", about.getBestRowIdentifier(null, "public", "author", 0, true), "COLUMN_NAME");
        for (ResultSet keys : List.of(about.getImportedKeys(null, "public", "book"),
                about.getExportedKeys(null, "public", "author"),
                about.getCrossReference(null, null, "author", null, null, "book"))) {
            expect("book_author_fkey book author author_pkey author id " + DatabaseMetaData.importedKeyCascade, keys,
                    "FK_NAME", "FKTABLE_NAME", "FKCOLUMN_NAME", "PK_NAME", "PKTABLE_NAME", "PKCOLUMN_NAME", "DELETE_RULE");
        }
        expect("book_pkey author A null, book_pkey title A null, by_price price D (ok), by_price lower(title) A (ok)",
                about.getIndexInfo(null, "public", "book", false, false),
                "INDEX_NAME", "COLUMN_NAME", "ASC_OR_DESC", "FILTER_CONDITION");
        expect("born, name, id", about.getIndexInfo(null, "public", "author", true, false), "COLUMN_NAME");
    }

    static void theServer(DatabaseMetaData about) throws SQLException {
        expect("app", about.getCatalogs(), "TABLE_CAT");
        expect("information_schema, pg_catalog, public", about.getSchemas(), "TABLE_SCHEM");
        expect("", about.getFunctions(null, "public", "%"), "FUNCTION_NAME");
        expect("", about.getProcedures(null, "public", "%"), "PROCEDURE_NAME");
        expect("", about.getUDTs(null, "public", "%", null), "TYPE_NAME");
        List<String> types = rows(about.getTypeInfo(), "TYPE_NAME", "DATA_TYPE");
        check(types.containsAll(List.of("int8 -5", "numeric 2", "timestamptz 93", "_text 2003")), types);
        List<String> privileges = rows(about.getTablePrivileges(null, "public", "book"), "PRIVILEGE");
        check(privileges.contains("SELECT"), privileges);
        check(about.getSQLKeywords().contains("autoincrement"), about.getSQLKeywords());
        check(about.getMaxColumnNameLength() == 63, about.getMaxColumnNameLength());
        check(about.getDefaultTransactionIsolation() == Connection.TRANSACTION_SERIALIZABLE, "the isolation level");
    }

    static List<String> rows(ResultSet result, String... columns) throws SQLException {
        List<String> rows = new ArrayList<>();
        while (result.next()) {
            List<String> cells = new ArrayList<>();
            for (String column : columns) {
                cells.add(result.getString(column));
            }
            rows.add(String.join(" ", cells));
        }
        return rows;
    }

    static void expect(String expected, ResultSet result, String... columns) throws SQLException {
        String found = String.join(", ", rows(result, columns));
        check(found.equals(expected), "expected '%s', got '%s'".formatted(expected, found));
    }

    static void check(boolean holds, Object what) {
        if (!holds) {
            throw new AssertionError(what);
        }
    }
}
