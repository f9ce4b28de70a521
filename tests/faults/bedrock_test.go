package faults

// Jobs that are created, taken and finished over Bedrock's protocol.

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/textproto"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

// Finishing a job deletes it, so a trigger keeps a record. The first insert makes the table.
var jobsSchema = []string{
	"INSERT INTO jobs (name) VALUES ('first')",
	`DELETE FROM jobs;
	CREATE TABLE done (number INTEGER NOT NULL, job INTEGER NOT NULL, lease TEXT);
	CREATE TRIGGER note AFTER DELETE ON jobs BEGIN INSERT INTO done VALUES (old.data ->> 'number', old.jobID, old.lease); END`,
}

type jobs struct {
	t                 *testing.T
	created, finished ledger
	// The number in `finished` of each job and lease token.
	leases sync.Map
}

type bedrockConn struct {
	*textproto.Conn
	socket net.Conn
}

type bedrockReply struct {
	status  string
	headers textproto.MIMEHeader
	body    []byte
}

func (b bedrockConn) call(lines []string) (reply bedrockReply, err error) {
	_ = b.socket.SetDeadline(time.Now().Add(patience))
	if err = b.PrintfLine("%s\r\nContent-Length: 0\r\n", strings.Join(lines, "\r\n")); err != nil {
		return
	}
	if reply.status, err = b.ReadLine(); err != nil {
		return
	}
	if reply.headers, err = b.ReadMIMEHeader(); err != nil {
		return
	}
	length, _ := strconv.Atoi(reply.headers.Get("Content-Length"))
	reply.body = make([]byte, length)
	_, err = io.ReadFull(b.R, reply.body)
	return
}

// call sends a command and its headers. `excuses` are the statuses by which it may be turned down.
func (j *jobs) call(c *client, excuses []string, lines ...string) (bedrockReply, fate) {
	if c.other == nil {
		socket, err := net.DialTimeout("tcp", c.node.host+":8888", patience)
		if err != nil {
			return bedrockReply{}, refused
		}
		c.other = bedrockConn{textproto.NewConn(socket), socket}
	}
	reply, err := c.other.(bedrockConn).call(lines)
	code, _, _ := strings.Cut(reply.status, " ")
	switch advice := reply.headers.Get("advice"); {
	case err != nil || advice == "unknown":
		c.disconnect()
		return reply, unknown
	case code == "200":
		return reply, committed
	case advice != "retry" && !slices.Contains(excuses, code):
		j.t.Errorf("Bedrock's protocol blamed a sound %s: %s %v", lines[0], reply.status, reply.headers)
	}
	return reply, refused
}

func (j *jobs) create(c *client) {
	number := j.created.next()
	_, told := j.call(c, nil, "CreateJob", "name: work/item", "retryAfter: +5 SECONDS", fmt.Sprintf(`data: {"number": %d}`, number))
	j.created.settle(number, told, c.node)
}

func (j *jobs) work(c *client) {
	reply, told := j.call(c, []string{"404", "555"}, "GetJobs", "name: work/*", "numResults: 4", "Connection: wait", "timeout: 2000")
	if told != committed {
		return
	}
	var taken struct{ Jobs []struct{ JobID int64 } }
	if err := json.Unmarshal(reply.body, &taken); err != nil {
		j.t.Errorf("%v in %s", err, reply.body)
	}
	for _, job := range taken.Jobs {
		// Some are left for their leases to run out.
		if c.random.IntN(100) == 0 {
			continue
		}
		number, token := j.finished.next(), reply.headers.Get("leaseToken")
		j.leases.Store(fmt.Sprint(job.JobID, " ", token), number)
		_, told := j.call(c, []string{"404", "409"}, "FinishJob", fmt.Sprint("jobID: ", job.JobID), "leaseToken: "+token)
		j.finished.settle(number, told, c.node)
	}
}

func (j *jobs) reconcileCreated(ctx context.Context, conn *pgx.Conn) error {
	return j.created.compareRows(ctx, conn, "SELECT number FROM done UNION ALL SELECT CAST(data ->> 'number' AS INTEGER) FROM jobs")
}

func (j *jobs) reconcileFinished(ctx context.Context, conn *pgx.Conn) error {
	times, lease := map[int]int{}, ""
	rows, _ := conn.Query(ctx, "SELECT job || ' ' || lease FROM done")
	_, err := pgx.ForEachRow(rows, []any{&lease}, func() error {
		number, ok := j.leases.Load(lease)
		if !ok {
			return fmt.Errorf("no worker finished the job and lease %s", lease)
		}
		times[number.(int)]++
		return nil
	})
	if err != nil {
		return err
	}
	return j.finished.compare(times)
}
