import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.logging.Level;
import java.util.logging.Logger;
import org.flywaydb.core.Flyway;
import org.flywaydb.core.api.FlywayException;
import org.flywaydb.core.api.configuration.FluentConfiguration;

/** Flyway: holds an advisory lock on one connection while it migrates on another, and cuts scripts at semicolons. */
public class FlywayTest {
    static final String URL = "jdbc:postgresql://%s:%s/%s?user=%s".formatted(
            System.getenv("PGHOST"), System.getenv("PGPORT"), System.getenv("PGDATABASE"), System.getenv("PGUSER"));
    static final Path LATER = Path.of(System.getenv("SCRATCH"), "later");

    public static void main(String[] arguments) throws Exception {
        Logger.getLogger("").setLevel(Level.SEVERE);
        Files.createDirectory(LATER);
        migrates();
        migratorsAtOnceApplyEachMigrationOnce();
        aFailedMigrationLeavesNothing();
        cleans();
        aTriggerIsMadeWhole();
    }

    static void migrates() throws Exception {
        Flyway flyway = configure().target("2").load();
        equal(flyway.migrate().migrationsExecuted, 3);
        equal(flyway.migrate().migrationsExecuted, 0);
        flyway.validate();
        equal(flyway.info().current().getVersion().toString(), "2");
        equal(column("SELECT name FROM authors ORDER BY id"), List.of("Ada", "it's; me"));
        equal(column("SELECT price FROM titles"), List.of("20.00"));
    }

    static void migratorsAtOnceApplyEachMigrationOnce() throws Exception {
        for (int version = 4; version <= 9; version++) {
            write("V" + version + "__count.sql", "INSERT INTO runs VALUES (" + version + ");");
        }
        Callable<Integer> migrator = () -> configure().load().migrate().migrationsExecuted;
        ExecutorService pool = Executors.newFixedThreadPool(3);
        int executed = 0;
        try {
            for (Future<Integer> result : pool.invokeAll(Collections.nCopies(3, migrator))) {
                executed += result.get();
            }
        } finally {
            pool.shutdown();
        }
        equal(executed, 7);
        equal(column("SELECT version FROM runs ORDER BY 1"), List.of("3", "4", "5", "6", "7", "8", "9"));
    }

    static void aFailedMigrationLeavesNothing() throws Exception {
        Path script = write("V10__fails.sql", "DELETE FROM runs; INSERT INTO authors (name) VALUES ('Ada');");
        Logger.getLogger("").setLevel(Level.OFF);
        try {
            configure().load().migrate();
            throw new AssertionError("the migration succeeded");
        } catch (FlywayException error) {
            equal(error.getMessage().contains("23505"), true);
        }
        Files.delete(script);
        equal(column("SELECT count(*) FROM runs"), List.of("7"));
        equal(configure().load().info().current().getVersion().toString(), "9");
    }

    static void cleans() throws Exception {
        configure().cleanDisabled(false).load().clean();
        equal(column("SELECT table_name FROM information_schema.tables WHERE table_schema = 'public'"), List.of());
        equal(configure().load().migrate().migrationsExecuted, 10);
    }

    static void aTriggerIsMadeWhole() throws Exception {
        write("V10__trigger.sql", """
                CREATE TRIGGER forget AFTER DELETE ON books BEGIN
                    INSERT INTO authors (name) VALUES (old.title);
                    DELETE FROM runs;
                END;
                INSERT INTO runs VALUES (10);
                """);
        equal(configure().load().migrate().migrationsExecuted, 1);
        equal(column("SELECT count(*) FROM runs"), List.of("8"));
        equal(column("DELETE FROM books RETURNING title"), List.of("Notes"));
        equal(column("SELECT count(*) FROM runs"), List.of("0"));
    }

    static FluentConfiguration configure() {
        return Flyway.configure().dataSource(URL, null, null).locations("filesystem:migrations", "filesystem:" + LATER);
    }

    static Path write(String name, String sql) throws Exception {
        return Files.writeString(LATER.resolve(name), sql);
    }

    static List<String> column(String sql) throws SQLException {
        try (Connection db = DriverManager.getConnection(URL); ResultSet rows = db.createStatement().executeQuery(sql)) {
            List<String> values = new ArrayList<>();
            while (rows.next()) {
                values.add(rows.getString(1));
            }
            return values;
        }
    }

    static void equal(Object got, Object expected) {
        if (!Objects.equals(got, expected)) {
            throw new AssertionError("got " + got + ", expected " + expected);
        }
    }
}
