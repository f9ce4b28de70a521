import com.zaxxer.hikari.HikariDataSource;
import java.io.StringReader;
import java.io.StringWriter;
import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.Date;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.sql.Timestamp;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashSet;
import java.util.List;
import java.util.Objects;
import java.util.UUID;
import org.postgresql.PGConnection;
import org.postgresql.util.PGobject;

/** JDBC: from a statement's sixth run it asks for binary results, and for no description. */
public class JdbcTest {
    static final String URL = "jdbc:postgresql://%s:%s/%s?user=%s".formatted(
            System.getenv("PGHOST"), System.getenv("PGPORT"), System.getenv("PGDATABASE"), System.getenv("PGUSER"));
    static final int RUNS = 8;

    interface Check {
        void run(Connection db) throws Exception;
    }

    public static void main(String[] arguments) throws Exception {
        for (Check check : List.<Check>of(JdbcTest::everyTypeThereAndBack, JdbcTest::batchesAndGeneratedKeys,
                JdbcTest::transactionsAndErrors, JdbcTest::aSchemaChange, JdbcTest::copyAndFetchSize, JdbcTest::aPool,
                JdbcTest::aTriggerThatTheDriverCuts)) {
            try (Connection db = DriverManager.getConnection(URL)) {
                execute(db, "DROP TABLE IF EXISTS t; CREATE TABLE t(id INTEGER PRIMARY KEY, name TEXT)");
                check.run(db);
            }
        }
    }

    static void everyTypeThereAndBack(Connection db) throws SQLException {
        Object[][] cases = {
            {"BOOLEAN", true},
            {"SMALLINT", Short.MIN_VALUE},
            {"INT4", Integer.MAX_VALUE},
            {"INTEGER", Long.MAX_VALUE},
            {"REAL", 0.1 + 0.2},
            {"NUMERIC", new BigDecimal("-12345.678")},
            {"TEXT", "007 naïve"},
            {"BLOB", new byte[] {0, -1, 65}},
            {"DATE", LocalDate.of(2026, 1, 31)},
            {"DATE", Date.valueOf("2026-01-31")},
            {"TIMESTAMP", LocalDateTime.parse("2026-01-31T12:00:00.123456")},
            {"TIMESTAMP", Timestamp.valueOf("2026-01-31 01:00:00.5")},
            {"TIMESTAMPTZ", OffsetDateTime.parse("2026-01-31T12:00:00Z")},
            {"TIMESTAMPTZ", Timestamp.valueOf("2026-01-31 01:00:00.5")},
            {"UUID", UUID.fromString("00112233-4455-6677-8899-aabbccddeeff")},
            {"JSON", json("json", "{\"a\": 1}")},
            {"JSONB", json("jsonb", "{\"a\": \"é\"}")},
        };
        for (int number = 0; number < cases.length; number++) {
            String table = "v" + number;
            Object value = cases[number][1];
            execute(db, "CREATE TABLE %s(v %2$s, absent %2$s)".formatted(table, cases[number][0]));
            execute(db, "INSERT INTO " + table + " VALUES (?, ?)", value, null);
            for (int run = 0; run < RUNS; run++) {
                try (PreparedStatement select = prepare(db, "SELECT * FROM " + table + " WHERE v = ?", value)) {
                    ResultSet row = select.executeQuery();
                    equal(row.next(), true);
                    boolean isNatural = value instanceof byte[] || value instanceof PGobject || value instanceof Timestamp;
                    equal(isNatural ? row.getObject(1) : row.getObject(1, value.getClass()), value);
                    equal(row.getObject(2), null);
                }
            }
        }
    }

    static void batchesAndGeneratedKeys(Connection db) throws SQLException {
        equal(firstRow(db, "SELECT b, a FROM (SELECT ? AS a, ? AS b)", "x", 7), List.of(7, "x"));
        try (PreparedStatement insert = db.prepareStatement("INSERT INTO t(name) VALUES (?)", Statement.RETURN_GENERATED_KEYS)) {
            for (long run = 1; run <= RUNS; run++) {
                for (String name : List.of("a", "b")) {
                    insert.setString(1, name);
                    insert.addBatch();
                }
                equal(insert.executeBatch(), new int[] {1, 1});
                ResultSet keys = insert.getGeneratedKeys();
                equal(keys.next() && keys.next() ? keys.getLong("id") : null, 2 * run);
                equal(totals(db), List.of(2 * run, run * (2 * run + 1)));
            }
        }
    }

    static void transactionsAndErrors(Connection db) throws SQLException {
        db.setTransactionIsolation(Connection.TRANSACTION_READ_COMMITTED);
        equal(db.getTransactionIsolation(), Connection.TRANSACTION_SERIALIZABLE);
        db.setAutoCommit(false);
        execute(db, "INSERT INTO t VALUES (1, 'a')");
        var savepoint = db.setSavepoint();
        execute(db, "INSERT INTO t VALUES (2, 'b')");
        equal(failure(db, "INSERT INTO t VALUES (1, 'again')"), "23505");
        equal(failure(db, "SELECT 1"), "25P02");
        db.rollback(savepoint);
        db.commit();
        db.setReadOnly(true);
        equal(failure(db, "DELETE FROM t"), "25006");
        db.rollback();
        equal(totals(db), List.of(1L, 1L));
    }

    static void aSchemaChange(Connection db) throws SQLException {
        execute(db, "INSERT INTO t VALUES (1, 'a')");
        for (int run = 0; run < RUNS; run++) {
            equal(firstRow(db, "SELECT * FROM t"), List.of(1L, "a"));
        }
        execute(db, "ALTER TABLE t ADD COLUMN score REAL DEFAULT 0.5");
        equal(firstRow(db, "SELECT * FROM t"), List.of(1L, "a", 0.5));
    }

    static void copyAndFetchSize(Connection db) throws Exception {
        String csv = "1,one\n2,\"t,wo\"\n3,\n";
        var copy = db.unwrap(PGConnection.class).getCopyAPI();
        equal(copy.copyIn("COPY t FROM STDIN (FORMAT csv)", new StringReader(csv)), 3L);
        var dumped = new StringWriter();
        copy.copyOut("COPY t TO STDOUT (FORMAT csv)", dumped);
        equal(dumped.toString(), csv);

        db.setAutoCommit(false);
        try (PreparedStatement select = prepare(db, "SELECT name FROM t")) {
            select.setFetchSize(2);
            var names = new ArrayList<String>();
            for (ResultSet rows = select.executeQuery(); rows.next();) {
                names.add(rows.getString(1));
            }
            equal(names, Arrays.asList("one", "t,wo", null));
        }
    }

    static void aPool(Connection db) throws SQLException {
        var sessions = new HashSet<Integer>();
        try (var pool = new HikariDataSource()) {
            pool.setJdbcUrl(URL);
            pool.setMaximumPoolSize(1);
            for (int id = 0; id < 3; id++) {
                try (Connection borrowed = pool.getConnection()) {
                    equal(borrowed.isValid(10), true);
                    execute(borrowed, "INSERT INTO t VALUES (?, 'a')", id);
                    sessions.add(borrowed.unwrap(PGConnection.class).getBackendPID());
                }
            }
        }
        equal(sessions.size(), 1);
        equal(totals(db), List.of(3L, 3L));
    }

    static PGobject json(String type, String text) throws SQLException {
        var object = new PGobject();
        object.setType(type);
        object.setValue(text);
        return object;
    }

    static void aTriggerThatTheDriverCuts(Connection db) throws Exception {
        execute(db, "INSERT INTO t VALUES (1, 'a')");
        String trigger = "CREATE TRIGGER r AFTER UPDATE ON t BEGIN %s new.id; DELETE FROM t; END;";
        equal(failure(db, trigger.formatted("SELCT")), "42601");
        equal(failure(db, trigger.formatted("SELECT")), "no error");
        equal(totals(db), List.of(1L, 1L));
        execute(db, "UPDATE t SET name = 'b'");
        equal(firstRow(db, "SELECT count(*) FROM t"), List.of(0L));
    }

    static PreparedStatement prepare(Connection db, String sql, Object... values) throws SQLException {
        PreparedStatement statement = db.prepareStatement(sql);
        for (int index = 0; index < values.length; index++) {
            statement.setObject(index + 1, values[index]);
        }
        return statement;
    }

    static void execute(Connection db, String sql, Object... values) throws SQLException {
        try (PreparedStatement statement = prepare(db, sql, values)) {
            statement.execute();
        }
    }

    static List<Object> firstRow(Connection db, String sql, Object... values) throws SQLException {
        try (PreparedStatement statement = prepare(db, sql, values)) {
            ResultSet rows = statement.executeQuery();
            equal(rows.next(), true);
            var row = new ArrayList<Object>();
            for (int column = 1; column <= rows.getMetaData().getColumnCount(); column++) {
                row.add(rows.getObject(column));
            }
            return row;
        }
    }

    static List<Object> totals(Connection db) throws SQLException {
        return firstRow(db, "SELECT count(*), sum(id) FROM t");
    }

    static String failure(Connection db, String sql) {
        try {
            execute(db, sql);
            return "no error";
        } catch (SQLException error) {
            return error.getSQLState();
        }
    }

    static void equal(Object got, Object wanted) {
        if (!Objects.deepEquals(got, wanted)) {
            throw new AssertionError("got " + got + ", wanted " + wanted);
        }
    }
}
