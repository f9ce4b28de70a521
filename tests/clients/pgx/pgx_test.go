// pgx: describes each statement once, then encodes and decodes by that description.
package pgxtest

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal(t *testing.T, got, want any) {
	t.Helper()
	if moment, ok := got.(time.Time); ok {
		got = moment.UTC()
	}
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %#v, want %#v", got, want)
	}
}

func exec(t *testing.T, db *pgx.Conn, sql string, arguments ...any) {
	t.Helper()
	_, err := db.Exec(t.Context(), sql, arguments...)
	check(t, err)
}

func connect(t *testing.T, options string) *pgx.Conn {
	db, err := pgx.Connect(t.Context(), options)
	check(t, err)
	t.Cleanup(func() { db.Close(t.Context()) })
	exec(t, db, "DROP TABLE IF EXISTS t; CREATE TABLE t(id INTEGER PRIMARY KEY, name TEXT)")
	return db
}

func totals(t *testing.T, db *pgx.Conn) (result [2]int64) {
	t.Helper()
	check(t, db.QueryRow(t.Context(), "SELECT count(*), sum(id) FROM t").Scan(&result[0], &result[1]))
	return result
}

func TestEveryTypeThereAndBack(t *testing.T) {
	db := connect(t, "")
	moment := time.Date(2026, 1, 31, 12, 0, 0, 123456000, time.UTC)
	for declared, value := range map[string]any{
		"BOOLEAN":     true,
		"SMALLINT":    int16(math.MinInt16),
		"INT4":        int32(math.MaxInt32),
		"INTEGER":     int64(math.MaxInt64),
		"REAL":        math.Pi,
		"NUMERIC":     -12345.678,
		"TEXT":        "007 naïve",
		"BLOB":        []byte{0, 255, 65},
		"DATE":        moment.Truncate(24 * time.Hour),
		"TIMESTAMP":   moment,
		"TIMESTAMPTZ": moment,
		"UUID":        [16]byte{1, 2, 15: 255},
		"JSON":        map[string]any{"a": 1.5},
		"JSONB":       map[string]any{"a": "é"},
	} {
		t.Run(declared, func(t *testing.T) {
			exec(t, db, fmt.Sprintf("CREATE TABLE v_%s(v %[1]s, absent %[1]s)", declared))
			exec(t, db, "INSERT INTO v_"+declared+" VALUES ($1, $2)", value, nil)
			back := reflect.New(reflect.TypeOf(value))
			var absent any
			row := db.QueryRow(t.Context(), "SELECT * FROM v_"+declared+" WHERE v = $1", value)
			check(t, row.Scan(back.Interface(), &absent))
			equal(t, back.Elem().Interface(), value)
			equal(t, absent, nil)
		})
	}
}

func TestParametersGoByNumberInEveryMode(t *testing.T) {
	for _, mode := range []string{"cache_statement", "cache_describe", "describe_exec", "exec", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			db := connect(t, "default_query_exec_mode="+mode)
			exec(t, db, "INSERT INTO t VALUES ($2, $1), ($3, $1)", "it's", 1, 2)
			var pair [2]string
			check(t, db.QueryRow(t.Context(), "SELECT $2, $1", "x", "y").Scan(&pair[0], &pair[1]))
			equal(t, pair, [2]string{"y", "x"})
			equal(t, totals(t, db), [2]int64{2, 3})
		})
	}
}

// In its simple protocol pgx writes each argument into the text, mostly as a string.
func TestTheSimpleProtocolStoresWhatTheExtendedOneDoes(t *testing.T) {
	simple, extended := connect(t, "default_query_exec_mode=simple_protocol"), connect(t, "")
	exec(t, simple, `CREATE TABLE both_ways(
		id serial PRIMARY KEY, n int, ok boolean, at timestamptz, raw bytea, price numeric(10,2), note text, doc jsonb)`)
	moment := time.Date(2026, 1, 1, 10, 0, 0, 123456000, time.FixedZone("", 2*3600))
	row := []any{2, true, moment, []byte{0, 255}, 19.999, `it's a \`, `{"a": 1}`}
	for _, db := range []*pgx.Conn{simple, extended} {
		exec(t, db, "INSERT INTO both_ways VALUES (DEFAULT, $1, $2, $3, $4, $5, $6, $7)", row...)
	}
	for _, db := range []*pgx.Conn{simple, extended} {
		rows, err := db.Query(t.Context(), `SELECT id FROM both_ways
			WHERE n * 2 > $1 AND ok AND ok = $2 AND at = $3 AND raw = $4 AND price > $5 AND note = $6 AND doc @> $7
			AND id = ANY($8) ORDER BY id`, append(row, []int{1, 2})...)
		check(t, err)
		ids, err := pgx.CollectRows(rows, pgx.RowTo[int])
		check(t, err)
		equal(t, ids, []int{1, 2})
	}
}

func TestTransactionsBatchesAndErrors(t *testing.T) {
	db, ctx := connect(t, ""), t.Context()
	insert := func(ids ...int) error {
		return pgx.BeginTxFunc(ctx, db, pgx.TxOptions{IsoLevel: pgx.Serializable}, func(tx pgx.Tx) error {
			batch := &pgx.Batch{}
			for _, id := range ids {
				batch.Queue("INSERT INTO t VALUES ($1, 'a')", id)
			}
			return tx.SendBatch(ctx, batch).Close()
		})
	}
	check(t, insert(1, 2))
	var failure *pgconn.PgError
	equal(t, errors.As(insert(3, 1, 4), &failure), true)
	equal(t, failure.Code, "23505")
	check(t, insert(5))
	equal(t, totals(t, db), [2]int64{3, 8})
}

func TestCopy(t *testing.T) {
	db := connect(t, "")
	rows := pgx.CopyFromSlice(3000, func(id int) ([]any, error) { return []any{id, "a"}, nil })
	count, err := db.CopyFrom(t.Context(), pgx.Identifier{"t"}, []string{"id", "name"}, rows)
	check(t, err)
	equal(t, count, int64(3000))
	equal(t, totals(t, db), [2]int64{3000, 2999 * 1500})
}

func TestAPoolUsesItsConnectionAgain(t *testing.T) {
	db := connect(t, "")
	pool, err := pgxpool.New(t.Context(), "pool_max_conns=1")
	check(t, err)
	defer pool.Close()
	for id := range 3 {
		check(t, pool.Ping(t.Context()))
		_, err := pool.Exec(t.Context(), "INSERT INTO t VALUES ($1, 'a')", id)
		check(t, err)
	}
	equal(t, pool.Stat().NewConnsCount(), int64(1))
	equal(t, totals(t, db), [2]int64{3, 3})
}
